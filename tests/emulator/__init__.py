"""Runs the GPU kernels' own sources on the CPU. `python -m tests.emulator` only builds them."""

import ctypes
import functools
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from octavo import _C
from tests import cmake

SOURCE = Path(__file__).parent
BUILD = SOURCE.parents[1] / "build" / "emulator"
MEMORY = 640 << 20


@functools.cache
def library():
    cmake.build(SOURCE, BUILD)
    loaded = ctypes.CDLL(BUILD / "libemulator.so")
    loaded.emulated_backend.restype = ctypes.c_void_p
    loaded.bank_conflicts.restype = ctypes.c_int64
    loaded.launch_count.restype = ctypes.c_int64
    loaded.launches.restype = ctypes.POINTER(ctypes.c_int64 * 2)
    return loaded


class Launch(NamedTuple):
    blocks: int
    busy: int
    """The blocks that found work."""


@contextmanager
def watched(*, last_block_first=False, idle=False, faulty_mma=False):
    """Yields a list that has every `Launch` once the context ends.

    With `idle`, a block stops as soon as it has found its work. That computes nothing, and makes
    real sizes affordable. With `faulty_mma`, the tensor cores get one row in 16 wrong.
    """
    launches, emulator = [], library()
    emulator.configure(last_block_first, idle, faulty_mma)
    try:
        yield launches
        launches += [Launch(*emulator.launches()[i]) for i in range(emulator.launch_count())]
    finally:
        emulator.configure(False, False, False)


class EmulatedGraphs:
    """A `GraphPool` whose graphs run their function again."""

    def warm_up(self, function):
        return function()

    def capture(self, function):
        return function

    def abandon(self):
        """It holds nothing."""


@dataclass(frozen=True)
class EmulatedGpu:
    """While one is selected, ops take CPU tensors for GPU tensors."""

    name: str
    warp_width: int
    capability: int
    shared_bytes: int
    dtypes: tuple
    """Those that the op tests run, so that no two emulated GPUs spend time on the same code."""
    processors: int = 8
    device = "cpu"

    def __str__(self):
        return f"emulated-{self.name}"

    @contextmanager
    def selected(self):
        gpu = self.warp_width, self.capability, self.processors, self.shared_bytes
        _C.emulate_gpu(library().emulated_backend(*gpu))
        # For an engine: memory that never fills, and graphs.
        memory = mock.patch("octavo.runner.memory.gpu.free_and_total", lambda _: (MEMORY, MEMORY))
        graphs = mock.patch("octavo.runner.model_instance.GraphPool", lambda _: EmulatedGraphs())
        try:
            with memory, graphs:
                yield self
        finally:
            _C.emulate_gpu(0)

    def supports(self, dtype):
        return dtype in self.dtypes

    def call(self, op, *args, **kwargs):
        return op(*args, **kwargs)


# Of the GPUs with tensor cores, sm_89 has the least shared memory.
SM_89 = EmulatedGpu("sm_89", 32, 89, 99 << 10, (torch.bfloat16, torch.float16))
GFX90A = EmulatedGpu("gfx90a", 64, 0, 64 << 10, (torch.float32,))
SM_90 = EmulatedGpu("sm_90", 32, 90, 227 << 10, (torch.bfloat16, torch.float16))
H100 = EmulatedGpu("h100", 32, 90, 227 << 10, (torch.bfloat16,), processors=132)
SM_75 = EmulatedGpu("sm_75", 32, 75, 64 << 10, (torch.float16,))
