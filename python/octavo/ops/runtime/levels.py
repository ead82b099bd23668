"""The instruction set, or level, that the CPU kernels use. `OCTAVO_CPU_LEVEL` can force one."""

import os

from octavo.ops.runtime.native import _C


def cpu_levels() -> list[str]:
    """The levels that this machine can run, slowest first."""
    return _C.cpu_levels()


def cpu_level() -> str:
    """The level in use."""
    return _C.cpu_level()


def set_cpu_level(level: str) -> None:
    """Use `level` from now on. Graphs that are already recorded keep theirs."""
    _C.set_cpu_level(level)


if _forced := os.environ.get("OCTAVO_CPU_LEVEL"):
    set_cpu_level(_forced)
