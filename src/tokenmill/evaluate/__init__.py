"""Scores: of a run's checkpoints on its own data, and of any model on text and benchmarks."""

from tokenmill.core.errors import import_extra

import_extra("torch", "train")
