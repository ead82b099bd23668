"""One rank's tiers of the prefix cache, which carry out the engine's transfers.

The runner's thread only copies what a step evicts. The rest is done by four others, so that none
waits for another's disk: one stores evicted entries, one finds, one loads and one writes.
One lock guards all their state, and every copy from or to the device.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import compress

import torch

from octavo.core.transfers import (
    STATE,
    CancelLoads,
    Clear,
    Close,
    Drop,
    Entry,
    Evict,
    Find,
    Keep,
    Load,
    Name,
    OnOutcome,
    Outcome,
    Restart,
    Tier,
    Transfer,
    Usage,
)
from octavo.runner.offload.copiers import Bytes, Copier
from octavo.runner.offload.disk import DiskTier
from octavo.runner.offload.folder import Folder
from octavo.runner.offload.host import HostTier
from octavo.runner.offload.worker import Worker
from octavo.runner.offload.writer import DiskWriter

_TRANSIT_BYTES = 2 << 30  # The most that may be copied off the device and not yet stored.


class Tiers:
    """Host memory, and a folder if there is one. Call `attach` before `execute`."""

    def __init__(
        self, rank: int, device: torch.device, host_budget: int, folder: Folder | None
    ) -> None:
        self._rank = rank
        self._lock = threading.RLock()
        self._host = HostTier(host_budget)
        self._folder = folder
        self._storing, self._finding, self._loading, writing = (
            Worker(f"octavo-kv-{task}", device) for task in ("store", "find", "load", "write")
        )
        self._writer = DiskWriter(writing, self._lock, self._report) if folder else None
        self._on_outcome: OnOutcome = lambda _: None
        self._engine_identity = ""
        self._epoch = 0  # Counts the times that the tiers were emptied.
        self._leaving: set[Name] = set()  # Evicted, and not yet stored.
        self._loads: set[int] = set()  # The jobs that may still touch the device.
        self._transit_bytes = self._dropped_bytes = self._damaged = 0

    def attach(self, copier: Copier, identity: str) -> None:
        """Serve a new, empty cache on the device. Host memory is emptied."""
        with self._lock:
            self._cancel_loads()
            self._copier, self._own_identity = copier, identity
            self._empty()

    def detach(self) -> None:
        """Let go of the device's cache, so that its memory can be freed."""
        self.attach(Copier({}), "")

    def execute(self, transfers: list[Transfer], on_outcome: OnOutcome) -> None:
        with self._lock:
            self._on_outcome = on_outcome
            for transfer in transfers:
                self._execute(transfer)

    def _execute(self, transfer: Transfer) -> None:
        match transfer:
            case Keep(entries) if self._writer:
                self._writer.keep(entries)
            case Evict(entries):
                self._evict(entries)
            case Drop(entries) if self._writer:
                for entry in filter(self._writer.leave, entries):
                    self._writer.receive(entry.name, None)
            case Find() if self._writer:
                self._finding.submit(partial(self._find, transfer))
            case Find():
                self._find(transfer)
            case Load(job, _, evicted):
                self._loads.add(job)
                self._copier.start_load()
                stored = threading.Event()
                self._storing.submit(stored.set)
                self._loading.submit(partial(self._load, transfer, self._let_go(evicted), stored))
            case CancelLoads():
                self._cancel_loads()
            case Restart(identity):
                self._cancel_loads()
                if identity != self._engine_identity:
                    self._engine_identity = identity
                    self._empty()
                elif self._writer:
                    self._writer.leave_all()
            case Clear(job):
                self._empty()
                if self._writer:
                    self._writer.worker.submit(partial(self._clear_disk, job, self._writer.disk))
                else:
                    self._report(job)
            case Close(job):
                self._cancel_loads()
                self._storing.submit(partial(self._close, job))

    def _empty(self) -> None:
        self._epoch += 1
        self._host.clear()
        self._leaving.clear()
        if self._writer and self._folder:
            identity = f"{self._engine_identity} {self._rank} {self._own_identity}"
            disk = DiskTier(self._folder, identity, self._copier.entry_bytes)
            self._writer.attach(self._copier, disk)

    def _cancel_loads(self) -> None:
        if self._loads:
            self._loads.clear()
            self._copier.cancel_loads()

    def _let_go(self, entries: list[Entry]) -> list[Entry]:
        """Note that entries leave the device, and return those that a tier wants a copy of."""
        wanted = []
        for entry in entries:
            size = self._copier.entry_bytes[entry.part]
            for_host = 0 < size <= self._host.budget and not self._host.touch(entry.name)
            if (self._writer and self._writer.leave(entry)) or for_host:
                self._leaving.add(entry.name)
                wanted.append(entry)
        return wanted

    def _evict(self, entries: list[Entry]) -> None:
        for batch in self._copier.batches(self._let_go(entries)):
            size = len(batch) * self._copier.entry_bytes[batch[0].part]
            if fetch := self._start_copy(batch):
                self._transit_bytes += size
                self._storing.submit(partial(self._store_evicted, batch, fetch, self._epoch, size))
            else:
                self._dropped_bytes += size
                self._store(batch, None, self._epoch)

    def _start_copy(self, batch: list[Entry]) -> Callable[[], Bytes] | None:
        """None if there is no room for the copy. That loses a prefix, and must not fail a step."""
        if self._transit_bytes < _TRANSIT_BYTES:
            # Torch has no narrower error for a lack of pinned memory.
            with suppress(MemoryError, RuntimeError):
                return self._copier.read(batch)
        return None

    def _store_evicted(
        self, batch: list[Entry], fetch: Callable[[], Bytes], epoch: int, size: int
    ) -> None:
        self._store(batch, fetch(), epoch)
        with self._lock:
            self._transit_bytes -= size
        self._report()

    def _store(self, batch: list[Entry], rows: Bytes | None, epoch: int) -> None:
        """Put the entries that have left the device in their tiers. Without rows, they are lost."""
        copies = [None] * len(batch) if rows is None else [row.copy() for row in rows]
        with self._lock:
            for entry, data in zip(batch, copies, strict=True) if epoch == self._epoch else ():
                self._leaving.discard(entry.name)
                if data is not None:
                    self._host.put(entry.name, data)
                if self._writer:
                    self._writer.receive(entry.name, data)

    def _find(self, find: Find) -> None:
        tiers, writer = bytearray(len(find.names)), self._writer
        for i, name in enumerate(find.names):
            with self._lock:
                is_near = self._host.touch(name) or name in self._leaving
                is_near = is_near or (writer is not None and writer.get(name) is not None)
            if is_near or not self._copier.entry_bytes[name[1]]:
                tiers[i] = Tier.HOST
            elif writer and writer.disk.has(name):
                tiers[i] = Tier.DISK
            elif name[1] in find.unbroken:
                break
        self._report(find.job, tiers=bytes(tiers))

    def _load(self, load: Load, evicted: list[Entry], stored: threading.Event) -> None:
        """Copy a batch at a time into the device, each after saving what it overwrites."""
        stored.wait()  # What it reads may have been evicted just before.
        started, copier, epoch = time.perf_counter(), self._copier, self._epoch
        unsaved = {_spot(entry): entry for entry in evicted}
        tiers = {
            e.name: Tier.ABSENT if copier.entry_bytes[e.part] else Tier.HOST for e in load.entries
        }
        try:
            for batch in copier.batches(load.entries):
                rows = copier.rows(batch[0].part, len(batch))
                found = [
                    self._read(entry.name, row) for entry, row in zip(batch, rows, strict=True)
                ]
                self._save(load.job, [unsaved.pop(s) for s in map(_spot, batch) if s in unsaved])
                if not all(found):
                    rows = rows[[bool(tier) for tier in found]]
                with self._lock:
                    if load.job not in self._loads:
                        return
                    whole = list(compress(batch, found))
                    wait = copier.write_for_load(whole, rows) if whole else lambda: None
                wait()
                tiers.update(zip((entry.name for entry in batch), found, strict=True))
            self._save(load.job, [unsaved.pop(spot) for spot in list(unsaved)])
        except Exception:
            with self._lock:  # A copy may be under way, to places that steps are about to get.
                copier.cancel_loads()
            raise
        finally:
            self._store(list(unsaved.values()), None, epoch)
            with self._lock:
                self._loads.discard(load.job)
            self._report(load.job, bytes(tiers.values()), time.perf_counter() - started)

    def _save(self, job: int, evicted: list[Entry]) -> None:
        for batch in self._copier.batches(evicted):
            with self._lock:
                fetch = self._copier.read_for_load(batch) if job in self._loads else lambda: None
                epoch = self._epoch
            self._store(batch, fetch(), epoch)

    def _read(self, name: Name, row: Bytes) -> Tier:
        """Fill a row with an entry, and return where it came from."""
        with self._lock:
            data, writer = self._host.lend(name), self._writer
            data = writer.get(name) if data is None and writer else data
        if data is not None:
            row[:] = data
            return Tier.HOST
        try:
            if writer:
                writer.disk.read(name, row)
                return Tier.DISK
        except OSError as error:
            self._damaged += not isinstance(error, FileNotFoundError)
        return Tier.ABSENT

    def _clear_disk(self, job: int, disk: DiskTier) -> None:
        try:
            disk.clear()
        except OSError as error:
            self._report(job, error=str(error))
        else:
            self._report(job)

    def _close(self, job: int) -> None:
        """Report once the disk has everything. All that was evicted has been stored by now."""
        if self._writer:
            self._writer.worker.submit(partial(self._flush, job, self._writer))
        else:
            self._report(job)

    def _flush(self, job: int, writer: DiskWriter) -> None:
        with self._lock:
            in_host = list(self._host.entries.items())
        try:
            writer.flush(in_host)
        finally:
            self._report(job)

    def _report(
        self, job: int = 0, tiers: bytes = b"", seconds: float = 0.0, error: str | None = None
    ) -> None:
        writer = self._writer
        with self._lock:  # So that no older figures arrive after newer ones.
            usage = Usage(
                host_bytes=self._host.used,
                written_bytes=writer.written_bytes if writer else 0,
                dropped_bytes=self._dropped_bytes + (writer.dropped_bytes if writer else 0),
                disk_errors=self._damaged + (writer.errors if writer else 0),
            )
            self._on_outcome(Outcome(self._rank, usage, job, tiers, seconds, error))


def _spot(entry: Entry) -> tuple[bool, int]:
    """Which pool an entry is in, and where."""
    return entry.part == STATE, entry.place
