"""A run on disk: its folder, checkpoints, logs and data history. Nothing here needs torch."""
