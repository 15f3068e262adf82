"""Batches from record files, by the rules of Lingvo's input generator."""
