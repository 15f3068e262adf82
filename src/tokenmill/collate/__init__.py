"""Samples padded into batches of NumPy arrays, and those handed to a framework."""
