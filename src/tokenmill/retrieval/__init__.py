"""The index over a corpus: finding text, and the steps that trained on it."""
