"""Copying pages and snapshots between a device's cache and rows of bytes in host memory.

An entry's row is its piece of each layer's tensors, one after another, each in the order of its
memory. Nothing is converted, so what comes back is the same bit for bit.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.core.transfers import Entry
from octavo.runner.device import upload

Bytes = NDArray[np.uint8]
_Words = NDArray[np.int32]

Pieces = Mapping[int, Sequence[Tensor]]
"""By part: the cache's tensors, each `[places, runs, elements]` and contiguous within a run."""

BATCH_BYTES = 16 << 20
"""About how much is copied at once. A step may have to wait for one such copy."""


class Copier:
    """Copies on a CPU, at once. It uses NumPy, since torch would start a team of threads beside the
    model's for each thread that called it.

    Its methods must not run at the same time, but the functions that they return may.
    """

    def __init__(self, pieces: Pieces) -> None:
        # As words, since torch's threads copy an element each. Any page or state divides into them.
        self._pieces = {
            part: _joined(piece.view(torch.int32) for piece in each)
            for part, each in pieces.items()
        }
        self._widths = {part: [t[0].numel() for t in each] for part, each in self._pieces.items()}
        self.entry_bytes = {part: 4 * sum(widths) for part, widths in self._widths.items()}

    def batches(self, entries: Iterable[Entry]) -> Iterator[list[Entry]]:
        """The entries in lists of one part, of a size to copy at once. Empty ones are left out."""
        part_of = attrgetter("part")
        for part, same in groupby(sorted(entries, key=part_of), part_of):
            if size := self.entry_bytes[part]:
                listed, count = list(same), max(BATCH_BYTES // size, 1)
                yield from (listed[i : i + count] for i in range(0, len(listed), count))

    def rows(self, part: int, count: int) -> Bytes:
        """Room for so many entries."""
        return np.empty((count, self.entry_bytes[part]), np.uint8)

    def read(self, batch: list[Entry]) -> Callable[[], Bytes]:
        """Copy entries as the steps so far leave them. Calling the result waits for the rows."""
        rows = self.rows(batch[0].part, len(batch))
        for cached, in_row in self._pairs(batch, rows):
            in_row[:] = cached
        return lambda: rows

    def start_load(self) -> None:
        """Have the copies of a load come after the steps so far. They need not wait for others."""

    def read_for_load(self, batch: list[Entry]) -> Callable[[], Bytes]:
        """Like `read`, for the entries that a load is about to overwrite."""
        return self.read(batch)

    def write_for_load(self, batch: list[Entry], rows: Bytes) -> Callable[[], None]:
        """Copy rows to the places of these entries. Calling the result waits for that."""
        for cached, in_row in self._pairs(batch, rows):
            cached[:] = in_row
        return lambda: None

    def cancel_loads(self) -> None:
        """Have later steps come after the copies that loads have started."""

    def _pairs(self, batch: list[Entry], rows: Bytes) -> Iterator[tuple[_Words, _Words]]:
        """Views of each piece of each entry: in the cache, and in its row."""
        pieces, widths = self._pieces[batch[0].part], self._widths[batch[0].part]
        for piece, width, end in zip(pieces, widths, accumulate(widths), strict=True):
            cached = piece.numpy()
            for entry, row in zip(batch, rows.view(np.int32), strict=True):
                yield cached[entry.place], row[end - width : end].reshape(piece.shape[1:])


class GpuCopier(Copier):
    """Copies between a GPU and pinned memory, on two side streams.

    What a step evicts is first gathered on the steps' own stream, at the speed of the GPU's memory,
    and crosses the bus while the step runs. Steps wait for the bus only if more than
    `staging_bytes` have yet to cross. A load has a stream to itself.
    """

    def __init__(self, pieces: Pieces, device: torch.device, staging_bytes: int) -> None:
        super().__init__(pieces)
        self._device = device
        self._streams = torch.get_device_module(device)
        self._steps = self._streams.current_stream(device)
        self._saves, self._loads = self._streams.Stream(device), self._streams.Stream(device)
        self._staging_bytes = staging_bytes
        # A gathered tensor may be freed only once the steps are ordered after its copy.
        self._staged: deque[tuple[Tensor, torch.Event]] = deque()

    def rows(self, part: int, count: int) -> Bytes:
        return self._pinned(part, count).numpy()

    @torch.inference_mode()
    def read(self, batch: list[Entry]) -> Callable[[], Bytes]:
        staged, room = self._staged, self._staging_bytes - BATCH_BYTES
        while staged and (staged[0][1].query() or sum(t.nbytes for t, _ in staged) > room):
            self._steps.wait_event(staged[0][1])
            staged.popleft()
        with self._streams.stream(self._steps):
            gathered = self._gather(batch)
        self._saves.wait_stream(self._steps)
        with self._streams.stream(self._saves):
            copied, fetch = self._download(batch[0].part, gathered)
        staged.append((gathered, copied))
        return fetch

    def start_load(self) -> None:
        self._loads.wait_stream(self._steps)

    @torch.inference_mode()
    def read_for_load(self, batch: list[Entry]) -> Callable[[], Bytes]:
        with self._streams.stream(self._loads):
            return self._download(batch[0].part, self._gather(batch))[1]

    @torch.inference_mode()
    def write_for_load(self, batch: list[Entry], rows: Bytes) -> Callable[[], None]:
        part = batch[0].part
        with self._streams.stream(self._loads):
            places = self._places(batch)
            arrived = torch.from_numpy(rows).to(self._device, non_blocking=True)
            columns = arrived.view(torch.int32).split(self._widths[part], dim=1)
            for piece, own in zip(self._pieces[part], columns, strict=True):
                piece.index_copy_(0, places, own.unflatten(1, piece.shape[1:]))
            return self._event(self._loads).synchronize

    def cancel_loads(self) -> None:
        self._steps.wait_stream(self._loads)

    def _gather(self, batch: list[Entry]) -> Tensor:
        places, pieces = self._places(batch), self._pieces[batch[0].part]
        gathered = [piece.index_select(0, places).flatten(1) for piece in pieces]
        return (torch.cat(gathered, dim=1) if gathered[1:] else gathered[0]).view(torch.uint8)

    def _download(self, part: int, gathered: Tensor) -> tuple[torch.Event, Callable[[], Bytes]]:
        """Start a copy to the host on the current stream."""
        rows = self._pinned(part, len(gathered)).copy_(gathered, non_blocking=True)
        copied = self._event(self._streams.current_stream(self._device))

        def fetch() -> Bytes:
            copied.synchronize()
            return rows.numpy()

        return copied, fetch

    def _event(self, stream: torch.Stream) -> torch.Event:
        event = self._streams.Event()
        event.record(stream)
        return event

    def _places(self, batch: list[Entry]) -> Tensor:
        return upload([entry.place for entry in batch], self._device, np.int64)

    def _pinned(self, part: int, count: int) -> Tensor:
        pinned = self._device.type != "cpu"
        return torch.empty(count, self.entry_bytes[part], dtype=torch.uint8, pin_memory=pinned)


def _joined(pieces: Iterable[Tensor]) -> list[Tensor]:
    """The pieces, with each whose runs go on from the one before made one with it.

    Most models' layers then take one copy, and not two each.
    """
    joined: list[Tensor] = []
    for piece in pieces:
        if joined and (both := _join(joined[-1], piece)) is not None:
            joined[-1] = both
        else:
            joined.append(piece)
    return joined


def _join(first: Tensor, second: Tensor) -> Tensor | None:
    """One view of the runs of both, if there is such a view."""
    (places, runs, elements), distance = first.shape, second.data_ptr() - first.data_ptr()
    step, rest = divmod(distance, runs * first.itemsize)
    fits = all(t.shape[1] == 1 or t.stride(1) == step for t in (first, second))
    alike = (first.stride(0), elements) == (second.stride(0), second.shape[2])
    shared = first.untyped_storage() is second.untyped_storage()
    if rest or step < elements or not (shared and fits and alike):
        return None
    return first.as_strided((places, runs + second.shape[1], elements), (first.stride(0), step, 1))
