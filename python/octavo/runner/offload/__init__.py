"""Offloading the prefix cache to host memory and disk: the half that moves the bytes."""
