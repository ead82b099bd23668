"""Loads the native module."""

import torch  # noqa: F401  First, so that `_C` shares its OpenMP runtime and so its threads.

from octavo import _C

__all__ = ["_C"]
