"""The memory layouts that kernels read weights in: panels for a CPU, fragments for a GPU."""
