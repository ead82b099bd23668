"""Parallelism and LoRA, applied to a model from outside."""
