"""Reads a file of tensors through one memory map, without the whole file becoming resident."""

import mmap
import weakref
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

_FAULT_REACH = 2 << 20  # A page fault also maps cached neighbours, up to a huge page of them.


class _Entry(NamedTuple):
    start: int
    stop: int
    dtype: torch.dtype
    shape: torch.Size


class MappedBytes:
    """A file whose tensors are views of one map. Callers must not write to them.

    A tensor's pages leave this process when its last view is freed. They stay in the system's
    page cache, and come back if the tensor is read again.
    """

    def __init__(self, path: Path) -> None:
        self._in_use: list[tuple[int, int]] = []
        with path.open("rb") as file:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def view(self, start: int, stop: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        if start == stop:
            return torch.empty(shape, dtype=dtype)
        data = memoryview(self._map)[start:stop]  # The tensor's storage keeps this alive.
        self._in_use.append((start, stop))
        weakref.finalize(data, self._release, start, stop)
        return torch.frombuffer(data, dtype=dtype).view(shape)

    def _release(self, start: int, stop: int) -> None:
        """Drop the pages that reading these bytes may have mapped, unless a tensor uses them."""
        self._in_use.remove((start, stop))
        low, high = max(start - _FAULT_REACH, 0), min(stop + _FAULT_REACH, len(self._map))
        for used_start, used_stop in sorted(self._in_use):
            self._drop(low, min(used_start, high))
            low = max(low, used_stop)
        self._drop(low, high)

    def _drop(self, start: int, stop: int) -> None:
        """Drop the pages that lie wholly within these bytes."""
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop:
            self._map.madvise(mmap.MADV_DONTNEED, start, stop - start)


class MappedFile(MappedBytes):
    """The tensors of a safetensors file."""

    def __init__(self, path: Path) -> None:
        self._entries: dict[str, _Entry] = {}
        with safe_open(path, "pt") as header:
            super().__init__(path)
            # The library has checked that the tensors leave no gaps, and end where the file does.
            stop = len(self._map)
            for name in reversed(header.offset_keys()):
                unread = header.get_tensor(name)
                self._entries[name] = _Entry(stop - unread.nbytes, stop, unread.dtype, unread.shape)
                stop -= unread.nbytes

    @property
    def names(self) -> list[str]:
        return sorted(self._entries)

    def read(self, name: str) -> Tensor:
        return self.view(*self._entries[name])
