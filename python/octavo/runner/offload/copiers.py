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
        self._pieces = {part: [t.view(torch.uint8) for t in each] for part, each in pieces.items()}
        self._widths = {part: [t[0].numel() for t in each] for part, each in self._pieces.items()}
        self.entry_bytes = {part: sum(widths) for part, widths in self._widths.items()}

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
        rows, places = self.rows(batch[0].part, len(batch)), [entry.place for entry in batch]
        for piece, columns in self._columns(batch[0].part, rows):
            columns[:] = piece[places]
        return lambda: rows

    def start_load(self) -> None:
        """Have the copies of a load come after the steps so far. They need not wait for others."""

    def read_for_load(self, batch: list[Entry]) -> Callable[[], Bytes]:
        """Like `read`, for the entries that a load is about to overwrite."""
        return self.read(batch)

    def write_for_load(self, batch: list[Entry], rows: Bytes) -> Callable[[], None]:
        """Copy rows to the places of these entries. Calling the result waits for that."""
        places = [entry.place for entry in batch]
        for piece, columns in self._columns(batch[0].part, rows):
            piece[places] = columns
        return lambda: None

    def cancel_loads(self) -> None:
        """Have later steps come after the copies that loads have started."""

    def _columns(self, part: int, rows: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        """Each of the cache's tensors, and the view of the rows that belongs to it."""
        widths = self._widths[part]
        for piece, width, end in zip(self._pieces[part], widths, accumulate(widths), strict=True):
            yield piece.numpy(), rows[:, end - width : end].reshape(len(rows), *piece.shape[1:])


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
            columns = arrived.split(self._widths[part], dim=1)
            for piece, own in zip(self._pieces[part], columns, strict=True):
                _as_words(piece).index_copy_(
                    0, places, _as_words(own.unflatten(1, piece.shape[1:]))
                )
            return self._event(self._loads).synchronize

    def cancel_loads(self) -> None:
        self._steps.wait_stream(self._loads)

    def _gather(self, batch: list[Entry]) -> Tensor:
        places, pieces = self._places(batch), self._pieces[batch[0].part]
        gathered = [_as_words(piece).index_select(0, places).flatten(1) for piece in pieces]
        return torch.cat([each.view(torch.uint8) for each in gathered], dim=1)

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


def _as_words(piece: Tensor) -> Tensor:
    """Torch's threads copy an element each. Pages and states are all multiples of four bytes."""
    return piece.view(torch.int32)
