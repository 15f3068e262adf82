"""Batches of NumPy arrays, handed to a framework."""
