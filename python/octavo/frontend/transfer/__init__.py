"""Weights that travel from a trainer to a server through torch.distributed."""
