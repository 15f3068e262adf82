"""Batches from a table, or from anything with a length and integer indexing."""
