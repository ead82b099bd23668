"""Runs the GPU kernels' own sources on the CPU. `python -m tests.emulator` only builds them."""

import ctypes
import functools
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from octavo import _C

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / "emulator"


@functools.cache
def library():
    steps = [["cmake", "--build", BUILD, "--parallel", "2"]]
    if not (BUILD / "build.ninja").exists():
        steps.insert(0, ["cmake", "-GNinja", "-S", SOURCE, "-B", BUILD])
    for step in steps:
        result = subprocess.run(step, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    loaded = ctypes.CDLL(BUILD / "libemulator.so")
    loaded.emulated_backend.restype = ctypes.c_void_p
    loaded.bank_conflicts.restype = ctypes.c_int64
    return loaded


@dataclass(frozen=True)
class EmulatedGpu:
    """While one is selected, ops take CPU tensors for GPU tensors."""

    name: str
    warp_width: int
    capability: int
    shared_bytes: int
    processors: int = 8
    device = "cpu"

    def __str__(self):
        return f"emulated-{self.name}"

    @contextmanager
    def selected(self):
        gpu = self.warp_width, self.capability, self.processors, self.shared_bytes
        _C.emulate_gpu(library().emulated_backend(*gpu))
        try:
            yield self
        finally:
            _C.emulate_gpu(0)

    def supports(self, dtype):
        return True

    def call(self, op, *args, **kwargs):
        return op(*args, **kwargs)


# Of the GPUs with tensor cores, sm_89 has the least shared memory.
SM_89 = EmulatedGpu("sm_89", warp_width=32, capability=89, shared_bytes=99 << 10)
GFX90A = EmulatedGpu("gfx90a", warp_width=64, capability=0, shared_bytes=64 << 10)
