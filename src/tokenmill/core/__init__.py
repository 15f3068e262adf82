"""Errors, configs, nested maps, atomic files and keyed random numbers."""
