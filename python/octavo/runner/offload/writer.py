"""Writing entries to disk behind the steps' back."""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from octavo.core.transfers import Entry, Name
from octavo.runner.offload.copiers import BATCH_BYTES, Bytes, Copier
from octavo.runner.offload.disk import DiskTier
from octavo.runner.offload.worker import Worker

_BACKLOG_BYTES = 256 << 20
_PAUSE_SECONDS = 10  # After an error.
_TICK = 1000  # Nanoseconds between the last uses of one list's entries.

_logger = logging.getLogger("octavo")


@dataclass(slots=True)
class _Unwritten:
    """An entry that the disk may lack. Without a place or data, it is on its way off the device."""

    last_use: int
    place: int | None = None
    data: Bytes | None = None

    @property
    def is_ready(self) -> bool:
        return self.place is not None or self.data is not None


class DiskWriter:
    """A queue of entries for the disk, and the thread that writes them.

    An entry waits where it is, on the device, so a long queue takes no memory. One that is evicted
    before its turn waits in a backlog, and is dropped if that is full: no step waits for the disk.

    Hold `lock` to call any method but `flush`. The thread takes it to read the device.
    """

    disk: DiskTier

    def __init__(
        self, worker: Worker, lock: threading.RLock, on_progress: Callable[[], None]
    ) -> None:
        self._lock = lock
        self._on_progress = on_progress
        self._queue: dict[Name, _Unwritten] = {}
        self._backlog_bytes = 0
        self._scheduled = False
        self._paused_until = 0.0
        self._has_warned = False
        self.worker = worker
        self.written_bytes = self.dropped_bytes = self.errors = 0

    def attach(self, copier: Copier, disk: DiskTier) -> None:
        """Start afresh, with an empty queue."""
        self._copier, self.disk = copier, disk
        self._queue, self._backlog_bytes = {}, 0

    def keep(self, entries: list[Entry]) -> None:
        if time.monotonic() < self._paused_until:
            return
        now = time.time_ns()
        for i, entry in enumerate(entries):
            if self._copier.entry_bytes[entry.part]:
                waiting = self._queue.setdefault(entry.name, _Unwritten(0))
                waiting.last_use, waiting.place = now - i * _TICK, entry.place
        self._schedule()

    def leave(self, entry: Entry) -> bool:
        """Note that an entry leaves the device. If this returns True, `receive` must follow."""
        waiting = self._queue.get(entry.name)
        if waiting is None or waiting.place != entry.place:
            return False
        waiting.place = None
        return waiting.data is None

    def receive(self, name: Name, data: Bytes | None) -> None:
        """Take the bytes of an entry that has left the device, or the news that they are lost."""
        if (waiting := self._queue.get(name)) is None or waiting.is_ready:
            return
        if data is not None and self._backlog_bytes < _BACKLOG_BYTES:
            waiting.data = data
            self._backlog_bytes += len(data)
            self._schedule()
        else:
            del self._queue[name]
            self.dropped_bytes += 0 if data is None else len(data)

    def leave_all(self) -> None:
        """Note that the device has lost all its entries."""
        for name, waiting in list(self._queue.items()):
            if waiting.place is not None:
                waiting.place = None
                self.receive(name, None)

    def get(self, name: Name) -> Bytes | None:
        """An entry from the backlog."""
        waiting = self._queue.get(name)
        return waiting.data if waiting else None

    def flush(self, others: Iterable[tuple[Name, Bytes]]) -> None:
        """Write the whole queue, and any of the others that the disk lacks. Run it on `worker`."""
        while self._write_batch():
            pass
        for name, data in others:
            if not self.disk.has(name) and not self._write(
                self.disk, {name: (data, time.time_ns())}
            ):
                break

    def _schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.worker.submit(self._run)

    def _run(self) -> None:
        with self._lock:
            self._scheduled = False
        if self._write_batch():
            with self._lock:
                self._schedule()
            self._on_progress()

    def _write_batch(self) -> bool:
        """Write the entries that have waited longest. False if none was ready."""
        with self._lock:
            queue, disk, batch = self._queue, self.disk, self._next_batch()
        if not batch:
            return False
        lacking = [name for name, last_use in batch.items() if not disk.touch(name, last_use)]
        with self._lock:
            if queue is not self._queue:
                return True
            waiting = {name: queue[name] for name in lacking if name in queue}
            rows = {name: each.data for name, each in waiting.items() if each.data is not None}
            on_device = [
                Entry(*name, each.place)
                for name, each in waiting.items()
                if each.place is not None and name not in rows
            ]
            reads = [(some, self._copier.read(some)) for some in self._copier.batches(on_device)]
        for some, fetch in reads:
            rows.update(zip((entry.name for entry in some), fetch(), strict=True))
        if rows and not self._write(disk, {name: (row, batch[name]) for name, row in rows.items()}):
            return True
        with self._lock:
            for name in batch.keys() - (waiting.keys() - rows.keys()):
                # One that was used again meanwhile stays, to have that noted.
                if queue is self._queue and name in queue and queue[name].last_use == batch[name]:
                    data = queue.pop(name).data
                    self._backlog_bytes -= 0 if data is None else len(data)
        return True

    def _next_batch(self) -> dict[Name, int]:
        batch, size = {}, 0
        for name, waiting in self._queue.items():
            if size >= BATCH_BYTES:
                break
            if waiting.is_ready:
                batch[name] = waiting.last_use
                size += self._copier.entry_bytes[name[1]]
        return batch

    def _write(self, disk: DiskTier, entries: dict[Name, tuple[Bytes, int]]) -> bool:
        try:
            for name, (row, last_use) in entries.items():
                self.written_bytes += len(row) * disk.write(name, row, last_use)
        except OSError as error:
            if not self._has_warned:
                cause, self._has_warned = error.strerror or error, True
                _logger.warning("Prefixes cannot be written to kv_offloading_dir: %s.", cause)
            with self._lock:
                self.errors += 1
                self.dropped_bytes += sum(self._copier.entry_bytes[part] for _, part in self._queue)
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
                self._queue, self._backlog_bytes = {}, 0
            return False
        return True
