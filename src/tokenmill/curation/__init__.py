"""Verdicts on documents."""
