"""One step loop for replicas that share their experts.

Each replica has its own sequences and cache, but no step can end without every rank's experts. So
the replicas are planned together, and each plan carries all their token counts. Ranks then have
nothing to agree on, one with no token runs its experts alone, and with no work nothing runs.
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

from octavo.core.lifecycle import ChangeOutcome, RunnerChange
from octavo.core.messages import Abort, Delta, EngineStats, Operation, Request, ResetPrefixCache
from octavo.core.step import Limits, Masks, StepPlan, StepResult
from octavo.core.transfers import OnOutcome, Transfer
from octavo.engine.affinity import Affinity
from octavo.engine.batch import ScheduledBatch
from octavo.engine.engine import NAP_SECONDS, Engine, Executor
from octavo.engine.lifecycle import Lifecycle


class JointExecutor(Executor, Protocol):
    """The runners of all the replicas. Its `limits` are those of each."""

    def forward(self, *plans: StepPlan) -> None:
        """Start each replica on its plan: all of them, or if interrupted, none."""

    def sample(self, masks: Masks, replica: int = 0) -> Callable[[], StepResult]: ...

    def transfer(
        self, transfers: list[Transfer], on_outcome: OnOutcome, replica: int = 0
    ) -> None: ...


class JointEngine:
    """An `Engine` for each replica, stepped together. It is used as a single one is."""

    def __init__(self, executor: JointExecutor, make_engine: Callable[[Executor], Engine]) -> None:
        self.executor = executor
        indices = range(executor.limits.replicas)
        self.replicas = [make_engine(cast(Executor, _Share(executor, i))) for i in indices]
        self._affinity = Affinity()
        self._lifecycle = Lifecycle(weakref.proxy(self))

    @property
    def limits(self) -> Limits:
        return self.replicas[0].limits

    @property
    def busy(self) -> bool:
        return self.has_work and not self._lifecycle.stands_still

    @property
    def has_work(self) -> bool:
        return any(each.has_work for each in self.replicas)

    def stats(self) -> EngineStats:
        held = EngineStats(waiting=len(self._lifecycle.held))
        return sum((each.stats() for each in self.replicas), held)

    def submit(self, message: Request | Abort) -> None:
        if self._lifecycle.holds(message):
            return
        if isinstance(message, Abort):
            for each in self.replicas:
                each.submit(message)
            return
        schedulers = enumerate(each.scheduler for each in self.replicas)
        loads = {i: len(each.running) + len(each.waiting) for i, each in schedulers}
        self.replicas[self._affinity.choose(message, loads)].submit(message)

    def step(self) -> list[Delta]:
        if not self.busy:
            self.executor.check()
        if self._lifecycle.stands_still:
            return []
        steps = [each.plan() for each in self.replicas]
        if any(steps):
            self._start(steps)
        elif self.busy and not any(each.pending for each in self.replicas):
            time.sleep(NAP_SECONDS)
        for each, step in zip(self.replicas, steps, strict=True):
            each.commit_due(started=step is not None)
        return self._take_deltas()

    def drain(self) -> list[Delta]:
        for each in self.replicas:
            each.commit()
        return self._take_deltas()

    def control(self, operation: Operation) -> bool:
        if not isinstance(operation, ResetPrefixCache):
            return self._lifecycle.run(operation)
        if not operation.preempt and any(each.scheduler.running for each in self.replicas):
            return False
        return all(each.control(operation) for each in self.replicas)

    def change_runners(self, change: RunnerChange) -> list[ChangeOutcome]:
        return self.executor.change(change)

    def empty_cache(self) -> None:
        for each in self.replicas:
            each.empty_cache()

    def adopt_cache(self) -> None:
        for each in self.replicas:
            each.adopt_cache()

    def reset(self) -> None:
        for each in self.replicas:
            each.reset()

    def fail_all(self, error: str) -> list[Delta]:
        return [delta for each in self.replicas for delta in each.fail_all(error)]

    def close(self) -> None:
        for each in self.replicas:
            each.close()
        self.executor.close()

    def _start(self, steps: list[ScheduledBatch | None]) -> None:
        """Start the steps, and fill in any that a replica can still make."""
        for index, each in enumerate(self.replicas):
            # One that waits for its last tokens would sit out this step, and make others sit out
            # the next. In a pipeline it should: the stages take turns.
            if steps[index] is None and each.pending and self.limits.stages == 1:
                each.commit()
                steps[index] = each.plan()
        plans = [step.plan if step else StepPlan() for step in steps]
        tokens = [sum(plan.counts) for plan in plans]
        for plan in plans:
            plan.replica_tokens = tokens
        self.executor.forward(*plans)
        for each, step in zip(self.replicas, steps, strict=True):
            if step:
                each.sample(step)

    def _take_deltas(self) -> list[Delta]:
        return [delta for each in self.replicas for delta in each.take_deltas()]


class _Share:
    """A `JointExecutor` as one replica's engine sees it."""

    def __init__(self, executor: JointExecutor, replica: int) -> None:
        self._executor = executor
        self.sample = partial(executor.sample, replica=replica)
        self.transfer = partial(executor.transfer, replica=replica)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._executor, name)

    def close(self) -> None:
        """The other replicas may still need the ranks."""


AnyEngine = Engine | JointEngine
