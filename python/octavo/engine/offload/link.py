"""The engine's connection to the tiers of its ranks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from queue import Empty, SimpleQueue

from msgspec.structs import astuple

from octavo.core.transfers import Drop, Entry, Evict, OnOutcome, Outcome, Transfer, Usage


@dataclass(eq=False)
class Job:
    """A transfer that every rank answers."""

    id: int
    ranks: int
    started: float = field(default_factory=time.monotonic)
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return len(self.outcomes) == self.ranks

    @property
    def age(self) -> float:
        return time.monotonic() - self.started

    @property
    def tiers(self) -> list[int]:
        """For each entry, the worst `Tier` of any rank."""
        return list(map(min, zip(*(each.tiers for each in self.outcomes), strict=True)))


class Link:
    """Queues transfers until they are sent, and gathers the ranks' outcomes into jobs."""

    def __init__(self, transfer: Callable[[list[Transfer], OnOutcome], None], ranks: int) -> None:
        self._transfer = transfer
        self._queued: list[Transfer] = []
        self._arrived: SimpleQueue[Outcome] = SimpleQueue()
        self._ids = count(1)
        self._open: dict[int, Job] = {}
        self._usages = [Usage()] * ranks

    @property
    def usage(self) -> Usage:
        """The figures of all ranks together."""
        return Usage(*map(sum, zip(*map(astuple, self._usages), strict=True)))

    def queue(self, transfer: Transfer) -> None:
        self._queued.append(transfer)

    def queue_removal(self, kind: type[Evict | Drop], entry: Entry) -> None:
        if self._queued and isinstance(last := self._queued[-1], kind):
            last.entries.append(entry)
        else:
            self.queue(kind([entry]))

    def take_evictions(self) -> list[Entry]:
        """Take the evictions out of the queue, for a load to carry."""
        evicted = [e for each in self._queued if isinstance(each, Evict) for e in each.entries]
        self._queued = [each for each in self._queued if not isinstance(each, Evict)]
        return evicted

    def discard(self) -> None:
        """Forget the transfers that have not been sent."""
        self._queued = []

    def send(self) -> None:
        if self._queued:
            queued, self._queued = self._queued, []
            self._transfer(queued, self._arrived.put)

    def start(self, transfer_of: Callable[[int], Transfer]) -> Job:
        """Send the transfer that is made from a new job's id."""
        job = Job(next(self._ids), len(self._usages))
        self._open[job.id] = job
        self.queue(transfer_of(job.id))
        self.send()
        return job

    def receive(self) -> None:
        """Take in the outcomes that have arrived."""
        while not self._arrived.empty():
            self._take(self._arrived.get())

    def wait(self, job: Job, seconds: float) -> bool:
        """Wait at most so long for a job. Returns whether it is done."""
        deadline = time.monotonic() + seconds
        try:
            while not job.done:
                self._take(self._arrived.get(timeout=max(deadline - time.monotonic(), 0)))
        except Empty:
            return False
        return True

    def _take(self, outcome: Outcome) -> None:
        self._usages[outcome.rank] = outcome.usage
        if job := self._open.get(outcome.job):
            job.outcomes.append(outcome)
            if job.done:
                del self._open[job.id]
