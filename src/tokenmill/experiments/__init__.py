"""The registry of experiments, and those that are built in."""
