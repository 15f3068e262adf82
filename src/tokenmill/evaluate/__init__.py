"""Scores of a run's checkpoints, from outside its process."""

from tokenmill.core.errors import import_extra

import_extra("torch", "train")
