"""The step loop: plan, execute, commit, with a queue of steps in flight."""

import time
import weakref
from collections import deque
from collections.abc import Callable
from typing import Protocol

from octavo.core.lifecycle import ChangeOutcome, RunnerChange
from octavo.core.messages import Abort, Delta, EngineStats, Operation, Request, ResetPrefixCache
from octavo.core.speculation import Speculation
from octavo.core.step import Limits, Masks, StepPlan, StepResult
from octavo.core.transfers import OnOutcome, Transfer
from octavo.engine.batch import ScheduledBatch
from octavo.engine.beams import BeamSearches
from octavo.engine.features.draft_costs import Clock
from octavo.engine.features.drafts import Drafter
from octavo.engine.grammars import Compiler
from octavo.engine.lifecycle import Lifecycle
from octavo.engine.masks import masks_for
from octavo.engine.offload.offloader import Offloader
from octavo.engine.scheduler import Scheduler

NAP_SECONDS = 0.001
"""How long a step waits if every sequence waits for a grammar or a load, to leave them the core."""


class Executor(Protocol):
    """The runner or runners of a model, wherever they live. Plans run in order."""

    limits: Limits
    steps_in_flight: int
    """How many steps to keep started. With two, planning one hides behind running the other."""

    def forward(self, plan: StepPlan, /) -> None:
        """Start the model on a plan."""

    def sample(self, masks: Masks) -> Callable[[], StepResult]:
        """Start sampling for that plan. Calling the result waits for it."""

    def transfer(self, transfers: list[Transfer], on_outcome: OnOutcome) -> None:
        """Give these to each runner's tiers, in order with the plans. Any thread may answer."""

    def change(self, change: RunnerChange) -> list[ChangeOutcome]:
        """Have each runner change its weights or memory. `limits` may then name new tiers."""

    def check(self) -> None:
        """Raise `ExecutorFailed` if a runner is gone, as the other methods would."""

    def save(self, folder: str, part_bytes: int) -> None:
        """Have each runner write its weights to `folder`, in files of about `part_bytes`."""

    def close(self) -> None: ...


class Engine:
    """A scheduler and an executor. Call `submit`, and then `step` for as long as it is `busy`."""

    def __init__(
        self,
        executor: Executor,
        prefix_caching: bool = True,
        grammars: Compiler | None = None,
        speculation: Speculation | None = None,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.executor = executor
        self.limits = executor.limits
        self._prefix_caching = prefix_caching
        self._earlier_preemptions = 0
        self._grammars = grammars
        self._drafter = Drafter(speculation, self.limits, clock) if speculation else None
        self._offloader: Offloader | None = None
        if self.limits.offloading:
            self._offloader = Offloader(self.limits, executor.transfer, executor.check, clock)
            # A program that never closes its engine still leaves its prefixes on the disk.
            self._close_offloader = weakref.finalize(self, self._offloader.close)
        self._lifecycle = Lifecycle(weakref.proxy(self))
        self.reset()

    def reset(self) -> None:
        """Forget every request, and every page that the device has cached.

        This is how to recover from an exception in a step, which may have struck anywhere. The
        runner needs no repair: it sets a sequence's row up afresh at each admission.
        """
        self.scheduler = Scheduler(self.limits, self._prefix_caching, self._drafter)
        self._beams = BeamSearches(self.scheduler)
        self._in_flight: deque[tuple[ScheduledBatch, Callable[[], StepResult]]] = deque()
        self._deltas: list[Delta] = []  # Committed and not yet returned: an exception loses none.
        if self._offloader:
            self._offloader.attach(self.scheduler, self.limits)

    @property
    def busy(self) -> bool:
        return self.has_work and not self._lifecycle.stands_still

    @property
    def has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    @property
    def pending(self) -> int:
        """How many steps are in flight."""
        return len(self._in_flight)

    def stats(self) -> EngineStats:
        scheduler, pool, drafter = self.scheduler, self.scheduler.cache.pool, self._drafter
        slots_held, slots = scheduler.cache.slot_use()
        stats = EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._lifecycle.held),
            pages_held=pool.size - pool.available,
            pages=pool.size,
            slots_held=slots_held,
            slots=slots,
            preemptions=self._earlier_preemptions + scheduler.preemptions,
            draft_rounds=drafter.rounds if drafter else 0,
            draft_tokens=drafter.drafted if drafter else 0,
            accepted_drafts=drafter.accepted if drafter else 0,
            drafts_by_position=tuple(drafter.drafted_by_position) if drafter else (),
            accepted_by_position=tuple(drafter.accepted_by_position) if drafter else (),
        )
        return self._offloader.add_to(stats) if self._offloader else stats

    def submit(self, message: Request | Abort) -> None:
        if self._lifecycle.holds(message):
            return
        if isinstance(message, Abort):
            self._beams.abort(message.request_id)
            self.scheduler.abort(message.request_id, message.index)
        elif message.beams:
            self._beams.add(message, message.beams)
        elif message.grammar is None:
            self.scheduler.add(message)
        else:
            assert self._grammars, "this engine was given no compiler for grammars"
            self.scheduler.add(message, self._grammars.submit(message.grammar))

    def step(self) -> list[Delta]:
        """Start a step if there is work, and commit the oldest if no more may be started."""
        if self._lifecycle.stands_still:
            self.executor.check()
            return []
        if step := self.plan():
            self._start(step)
        elif not self.busy:
            self.executor.check()
        elif not self._in_flight:
            time.sleep(NAP_SECONDS)
        self.commit_due(started=step is not None)
        return self.take_deltas()

    def drain(self) -> list[Delta]:
        """Commit every step in flight, and start none."""
        self.commit()
        return self.take_deltas()

    def control(self, operation: Operation) -> bool:
        """Run an operation and return its result. No step may be in flight: see `drain`."""
        assert not self._in_flight
        match operation:
            case ResetPrefixCache(preempt):
                return self._reset_prefix_cache(preempt)
            case _:
                return self._lifecycle.run(operation)

    def change_runners(self, change: RunnerChange) -> list[ChangeOutcome]:
        return self.executor.change(change)

    def empty_cache(self) -> None:
        """Preempt every sequence, and forget all that the device has cached."""
        scheduler = self.scheduler
        for sequence in reversed(list(scheduler.running)):  # The oldest ends up first in the queue.
            scheduler.preempt(sequence)
        scheduler.cache.reset_prefix_cache(scheduler.waiting)

    def adopt_cache(self) -> None:
        """Let the lower tiers serve an empty cache, whose memory or weights are new."""
        if self._offloader:
            self.limits = self.executor.limits
            self._offloader.attach(self.scheduler, self.limits)

    def fail_all(self, error: str) -> list[Delta]:
        """Reset, and return the last delta of every request that was open."""
        self._earlier_preemptions += self.scheduler.preemptions
        deltas, request_ids = self._deltas, list(self.scheduler.requests)
        self.reset()
        return deltas + [
            Delta(request_id, 0, finish_reason="error", error=error, blameless=True)
            for request_id in request_ids
        ]

    def close(self) -> None:
        if self._offloader:
            self._close_offloader()
            self._offloader = None
        self.reset()
        self.executor.close()

    # The parts of a step, which a `JointEngine` interleaves with those of other replicas.

    def plan(self) -> ScheduledBatch | None:
        """The next step, if there is work. The caller must start its forward pass."""
        if self._offloader:
            self._offloader.poll()
        step = self.scheduler.plan()
        if step and self._offloader:
            self._offloader.before_step(step.plan)
        return step

    def sample(self, step: ScheduledBatch) -> None:
        """Put a step in flight whose forward pass has started."""
        masks = masks_for(step, self.scheduler, self.commit)
        self._in_flight.append((step, self.executor.sample(masks)))

    def commit_due(self, started: bool) -> None:
        """Make room for another step in flight. If none was `started`, commit the oldest."""
        self.commit(max((self.executor.steps_in_flight if started else self.pending) - 1, 0))
        if self._offloader:
            self._offloader.send()

    def commit(self, leaving: int = 0) -> None:
        """Commit the oldest steps in flight."""
        while len(self._in_flight) > leaving:
            step, result = self._in_flight.popleft()
            self._deltas += self._beams.filter(self.scheduler.commit(step, result()))
            if self._offloader:
                self._offloader.after_step()

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def _start(self, step: ScheduledBatch) -> None:
        self.executor.forward(step.plan)
        self.sample(step)

    def _reset_prefix_cache(self, preempt: bool) -> bool:
        if self.scheduler.running and not preempt:
            return False
        self.empty_cache()
        if self._offloader:
            self._offloader.clear()
        return True
