"""Saved forms."""
