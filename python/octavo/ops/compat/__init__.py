"""Ops with the names and argument order of vLLM's, on the same kernels as the engine's."""
