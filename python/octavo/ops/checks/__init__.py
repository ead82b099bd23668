"""Small random calls of the kernels, compared with their references."""
