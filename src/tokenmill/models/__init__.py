"""Torch modules that know nothing of ranks, each saved with its own config."""

from tokenmill.core.errors import import_extra

import_extra("torch", "train")
