"""How any task is trained: the run, the loop, its hooks and the driver."""
