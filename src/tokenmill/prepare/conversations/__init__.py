"""Conversations to text with a loss mask, through a chat template."""
