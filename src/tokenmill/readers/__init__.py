"""Files to records, a block at a time."""
