"""Host memory straight from the system: zeroed, resident once touched, and returned when freed."""

import ctypes
import math
import mmap
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor

from octavo.ops.runtime.native import _C

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_spare: ContextVar[Tensor | None] = ContextVar("spare", default=None)


def lazy_zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros that, on the CPU, take no memory until they are written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    return _view(_map(math.prod(shape) * dtype.itemsize), 0, shape, dtype)


class _HugePages:
    """An allocator of tensors in regions of huge pages. A region lives as long as its tensors.

    Decoding streams every weight once a token. With 4 KiB pages that is a TLB miss every 64 lines.
    """

    _REGION = 32 * _HUGE_PAGE

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: weakref.WeakKeyDictionary[mmap.mmap, int] = weakref.WeakKeyDictionary()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        spare = _spare.get()
        if spare is not None and (spare.shape, spare.dtype) == (tuple(shape), dtype):
            _spare.set(None)
            return spare
        size = -(-math.prod(shape) * dtype.itemsize // _CACHE_LINE) * _CACHE_LINE
        with self._lock:
            region = next((r for r, used in self._open.items() if used + size <= len(r)), None)
            if region is None:
                region = _map(-(-max(size, self._REGION) // _HUGE_PAGE) * _HUGE_PAGE)
                with suppress(AttributeError, OSError):  # Not every system has huge pages.
                    region.madvise(mmap.MADV_HUGEPAGE)
            offset = self._open.get(region, 0)
            self._open[region] = offset + size
        _C.numa.first_touch(torch.frombuffer(region, dtype=torch.uint8, count=size, offset=offset))
        return _view(region, offset, shape, dtype)


streamed_zeros = _HugePages().zeros
"""Resident zeros for data that kernels stream through whole, such as packed weights.

With several NUMA nodes, each part lies on the node whose threads take that part as their share.
"""


@contextmanager
def packing_into(matrix: Tensor | None) -> Iterator[None]:
    """Have `streamed_zeros` hand out this packed float matrix again, to pack another in its place.

    Packing writes all of it but its padding, which is still zero.
    """
    token = _spare.set(matrix)
    try:
        yield
    finally:
        _spare.reset(token)


def trim_heap() -> None:
    """Return the heap's free pages to the system.

    glibc seldom reuses the aligned block of a freed tensor, so a long run of temporaries leaves
    most of them resident.
    """
    with suppress(AttributeError):  # Other C libraries have no such call.
        ctypes.CDLL(None).malloc_trim(0)


def _map(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def _view(region: mmap.mmap, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.frombuffer(region, dtype=dtype, count=math.prod(shape), offset=offset).view(*shape)
