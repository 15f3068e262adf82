"""Scores of a run's checkpoints, from outside its process."""
