"""Objectives: how pieces of a corpus become the rows of a training batch."""
