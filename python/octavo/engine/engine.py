"""The step loop: plan, execute, commit, with a queue of steps in flight."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from octavo.core.messages import Abort, Delta, EngineStats, Request
from octavo.core.step import Limits, StepPlan, StepResult
from octavo.engine.scheduler import Scheduler, Step


class Executor(Protocol):
    """Runs plans, in order, wherever the model lives."""

    limits: Limits
    steps_in_flight: int
    """How many steps to keep started. With two, planning one hides behind running the other."""

    def forward(self, plan: StepPlan) -> None:
        """Start the model on a plan."""

    def sample(self) -> Callable[[], StepResult]:
        """Start sampling for that plan. Calling the result waits for it."""

    def close(self) -> None: ...


class Engine:
    def __init__(self, executor: Executor, prefix_caching: bool = True) -> None:
        self.executor = executor
        self.limits = executor.limits
        self._prefix_caching = prefix_caching
        self._earlier_preemptions = 0
        self.reset()

    def reset(self) -> None:
        """Forget every request and cached page.

        This is how to recover from an exception in a step, which may have struck anywhere. The
        runner needs no repair: it sets a slot up afresh at each admission.
        """
        self.scheduler = Scheduler(self.limits, self._prefix_caching)
        self._in_flight: deque[tuple[Step, Callable[[], StepResult]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def stats(self) -> EngineStats:
        scheduler, pool = self.scheduler, self.scheduler.cache.pool
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_held=pool.size - pool.available,
            pages=pool.size,
            preemptions=self._earlier_preemptions + scheduler.preemptions,
        )

    def submit(self, message: Request | Abort) -> None:
        if isinstance(message, Request):
            self.scheduler.add(message)
        else:
            self.scheduler.abort(message.request_id, message.index)

    def step(self) -> list[Delta]:
        """Start a step if there is work, and commit the oldest if no more may be started."""
        if step := self.scheduler.plan():
            self.executor.forward(step.plan)
            self._in_flight.append((step, self.executor.sample()))
            if len(self._in_flight) < self.executor.steps_in_flight:
                return []
        if not self._in_flight:
            return []
        step, result = self._in_flight.popleft()
        return self.scheduler.commit(step, result())

    def fail_all(self, error: str) -> list[Delta]:
        """Reset, and return the last delta of every request that was open."""
        request_ids = list(self.scheduler.requests)
        self._earlier_preemptions += self.scheduler.preemptions
        self.reset()
        return [
            Delta(request_id, 0, finish_reason="error", error=error) for request_id in request_ids
        ]

    def close(self) -> None:
        self.reset()
        self.executor.close()
