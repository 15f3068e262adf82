"""The registry of experiments, and those that are built in."""

from tokenmill.core.errors import import_extra

import_extra("torch", "train")
