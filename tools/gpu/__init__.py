"""The parts of `tools/gpu-check`, and the check of the GPU builds that needs no GPU."""
