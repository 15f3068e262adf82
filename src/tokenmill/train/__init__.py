"""The training loop and what surrounds it: drivers, hooks, run folders and decoding."""
