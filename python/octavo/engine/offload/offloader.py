"""An engine's handle on the lower tiers of its prefix cache."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from octavo.core.messages import EngineStats
from octavo.core.step import ExecutorFailed, Limits, StepPlan
from octavo.core.transfers import FLUSH_SECONDS, Clear, Close, OnOutcome, Restart, Transfer
from octavo.engine.features.draft_costs import Clock
from octavo.engine.offload.costs import Costs
from octavo.engine.offload.journal import Journal
from octavo.engine.offload.link import Job, Link
from octavo.engine.offload.restorer import Restorer, Tokens
from octavo.engine.scheduler import Scheduler

_CLEAR_SECONDS = 600

_logger = logging.getLogger("octavo")


class Offloader:
    """Connects a scheduler's cache to the tiers, and times the steps. Call `attach` first."""

    def __init__(
        self,
        limits: Limits,
        transfer: Callable[[list[Transfer], OnOutcome], None],
        check: Callable[[], None],
        clock: Clock,
    ) -> None:
        assert limits.offloading
        self._check = check
        self._clock = clock
        self._link = Link(transfer, limits.offloading.ranks)
        self._costs = Costs(limits.page_size)
        self._tokens = Tokens()
        self._last_end = 0.0

    def attach(self, scheduler: Scheduler, limits: Limits) -> None:
        """Serve a new, empty cache. It finds the entries of the identity in `limits`."""
        assert limits.offloading
        link, costs = self._link, self._costs
        self._restorer = Restorer(scheduler.cache, limits, link, costs, self._tokens)
        self._in_flight: deque[tuple[StepPlan, float]] = deque()
        scheduler.cache.watch(Journal(link, costs, limits.offloading, limits.page_size))
        scheduler.delays = self._restorer.delays
        link.discard()
        link.queue(Restart(limits.offloading.identity))

    def poll(self) -> None:
        """Take in what the tiers have done. Call it before each plan."""
        self._restorer.poll()

    def send(self) -> None:
        """Tell the tiers what has changed in the cache."""
        self._link.send()

    def before_step(self, plan: StepPlan) -> None:
        self.send()  # What the plan evicts must be copied before it runs.
        self._in_flight.append((plan, self._clock()))

    def after_step(self) -> None:
        """Note that the oldest step in flight is done."""
        (plan, started), now = self._in_flight.popleft(), self._clock()
        self._costs.stepped(plan, now - max(started, self._last_end))
        self._last_end = now

    def clear(self) -> None:
        """Delete the entries of every tier, and return once they are gone."""
        self._restorer.cancel()
        self._restorer.forget()
        job = self._link.start(Clear)
        if not self._wait(job, _CLEAR_SECONDS):
            raise OSError(
                f"kv_offloading_dir was not cleared in {_CLEAR_SECONDS} s; check its disk"
            )
        if error := next((each.error for each in job.outcomes if each.error), None):
            raise OSError(f"kv_offloading_dir could not be cleared: {error}")

    def close(self) -> None:
        """Wait for the disk to get what it still lacks."""
        with suppress(ExecutorFailed):
            if not self._wait(self._link.start(Close), FLUSH_SECONDS):
                _logger.warning("Some prefixes did not reach the disk in %d s.", FLUSH_SECONDS)

    def add_to(self, stats: EngineStats) -> EngineStats:
        self._link.receive()
        tokens, usage = self._tokens, self._link.usage
        return replace(
            stats,
            offload_sought=tokens.sought,
            offload_loaded=tokens.loaded,
            offload_skipped=tokens.skipped,
            offload_host_bytes=usage.host_bytes,
            offload_written_bytes=usage.written_bytes,
            offload_dropped_bytes=usage.dropped_bytes,
            offload_disk_errors=usage.disk_errors,
        )

    def _wait(self, job: Job, seconds: int) -> bool:
        for _ in range(seconds):
            if self._link.wait(job, 1):
                return True
            self._check()
        return False
