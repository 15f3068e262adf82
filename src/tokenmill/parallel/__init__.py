"""Training on several ranks, built on torch.distributed."""
