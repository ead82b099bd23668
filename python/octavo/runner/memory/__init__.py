"""Measuring free memory, and allocating the KV cache in it."""
