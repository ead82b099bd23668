"""Whether an engine runs, is paused or sleeps, and the changes that it may make meanwhile."""

from typing import Protocol

from octavo.core.lifecycle import (
    ChangeOutcome,
    CommitWeights,
    LifecycleOperation,
    LoadWeights,
    Memory,
    Pause,
    Resume,
    RunnerChange,
    Sleep,
    WakeUp,
)
from octavo.core.messages import Abort, Request
from octavo.core.validation import InvalidValue


class Host(Protocol):
    """What a `Lifecycle` needs of its engine."""

    @property
    def has_work(self) -> bool: ...

    def submit(self, message: Request | Abort) -> None: ...

    def change_runners(self, change: RunnerChange) -> list[ChangeOutcome]: ...

    def empty_cache(self) -> None: ...

    def adopt_cache(self) -> None: ...


class Lifecycle:
    """Keeps requests apart from changes of weights and memory.

    Before a change every sequence is preempted and the cache forgotten, so no key or value that
    old weights made is ever read under new ones.
    """

    def __init__(self, engine: Host) -> None:
        self._engine = engine
        self._paused = self._draining = self._has_update = False
        self._asleep: set[Memory] = set()
        self.held: dict[str, list[Request | Abort]] = {}
        """By request: what came during a pause."""

    @property
    def stands_still(self) -> bool:
        return self._paused and not self._draining

    def holds(self, message: Request | Abort) -> bool:
        """Keep a message for the end of the pause, if it is for no request that has begun."""
        if isinstance(message, Request):
            if self._paused:
                self.held[message.id] = [message]
            return self._paused
        if message.request_id not in self.held:
            return False
        if message.index is None:
            del self.held[message.request_id]
        else:
            self.held[message.request_id].append(message)
        return True

    def run(self, operation: LifecycleOperation) -> bool:
        match operation:
            case Pause(drain):
                self._paused, self._draining = True, drain and not self._is_changing
                return not self._engine.has_work
            case Resume():
                self._resume()
            case LoadWeights():
                if "weights" in self._asleep:
                    raise InvalidValue('the weights are asleep; first call wake_up(["weights"])')
                self._stop()
                self._has_update = True
                self._change(operation)
            case Sleep(discard):
                self._stop()
                self._asleep, self._has_update = (
                    {"weights", "kv_cache"},
                    self._has_update or discard,
                )
                self._change(operation)
            case WakeUp(memory):
                woken = [each for each in memory if each in self._asleep]
                self._change(WakeUp(woken))
                self._asleep -= set(woken)
                if "kv_cache" in woken:
                    self._engine.adopt_cache()
        return True

    @property
    def _is_changing(self) -> bool:
        return self._has_update or bool(self._asleep)

    def _stop(self) -> None:
        self._paused, self._draining = True, False
        if not self._is_changing:
            self._engine.empty_cache()

    def _resume(self) -> None:
        if self._asleep:
            raise InvalidValue(f"the engine is asleep; first call wake_up({sorted(self._asleep)})")
        if self._has_update:
            self._change(CommitWeights())
            self._has_update = False
            self._engine.adopt_cache()
        held, self.held, self._paused = self.held, {}, False
        for messages in held.values():
            for message in messages:
                self._engine.submit(message)

    def _change(self, change: RunnerChange) -> None:
        outcomes = self._engine.change_runners(change)
        if error := next((each.error for each in outcomes if each.error), None):
            raise InvalidValue(error)
        if unknown := set.intersection(*(set(each.unknown) for each in outcomes)):
            raise InvalidValue(
                f"the model has no weight {min(unknown)}; use the names in its checkpoint"
            )
