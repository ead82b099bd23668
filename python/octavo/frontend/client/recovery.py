"""Outliving an engine: when it dies another is started, and its requests go on where they were.

A request's next token depends only on its tokens so far and its seed, which the frontend chose. So
a request is resumed by sending it again, with the tokens that have been reported.
"""

import atexit
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Set
from concurrent.futures import ThreadPoolExecutor, wait

from msgspec.structs import replace

from octavo.core.messages import Abort, Answer, Control, Delta, EngineInput, EngineStats, Report
from octavo.core.step import Limits
from octavo.frontend.client.base import EngineClient, Listener
from octavo.frontend.client.engine_loop import IDLE_REPORT_SECONDS
from octavo.frontend.client.ledger import Ledger

PAUSES = (0.0, 1.0, 5.0)
"""The seconds before each attempt at a restart. A device's memory may take a while to come free."""
MOST_FUTILE_LIVES = 10
"""How many engines in a row may die before they have been of use."""
_USEFUL_REPORTS = 20  # An engine is of use once it has sent a delta, or so many reports.
_LEAST_LOAD_SECONDS, _LOAD_TIMES_THE_FIRST = 300, 10

_logger = logging.getLogger("octavo")


class Recovery:
    """An `EngineClient` that replaces its engine whenever that dies, stalls or raises in a step.

    `restart` starts an engine that can take what the first could, or raises `ValueError`. The
    listener hears of a failure only if no other engine can be had.
    """

    def __init__(self, first: EngineClient, restart: Callable[[Limits], EngineClient]) -> None:
        self._client, self._restart = first, restart
        self._created = time.monotonic()
        self._ledger = Ledger()
        self._controls: dict[int, Control] = {}  # Those not yet answered.
        self._control_deaths: Counter[int] = Counter()
        self._life: _Life | None = None  # None while there is no engine to send to.
        self._restarts = self._futile_lives = 0
        self._earlier = self._stats = EngineStats()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        # Keeps reports in order. `send` never takes it, since a listener may wait for a sender.
        self._reporting = threading.RLock()

    def open(self, listener: Listener) -> Limits:
        self._listener = listener
        self._limits = self._client.open(life := _Life(self, listener))
        took = time.monotonic() - self._created
        self._load_seconds = max(_LEAST_LOAD_SECONDS, _LOAD_TIMES_THE_FIRST * took)
        atexit.register(self.close)
        self._begin(life)
        return self._limits

    def send(self, message: EngineInput) -> None:
        with self._lock:
            if isinstance(message, Abort):
                self._ledger.end(message.request_id, message.index)
            elif isinstance(message, Control):
                self._controls[message.id] = message
            else:
                self._ledger.add(message)
            if self._life and isinstance(message, Abort | Control):
                self._client.send(message)
            self._release()

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self._closed.set()
            self._life = None
        self._client.close()

    def on_report(self, life: "_Life", report: Report) -> None:
        with self._reporting:
            # After an exception a device may be of no more use, and only a new process is sure.
            raised = next((delta.error for delta in report.deltas if delta.blameless), None)
            if restarting := raised and not self._listener.restart_barriers:
                report = replace(report, deltas=[d for d in report.deltas if not d.blameless])
            with self._lock:
                if life is not self._life:
                    return
                life.reports += 1
                if report.deltas or life.reports >= _USEFUL_REPORTS:
                    self._futile_lives = 0
                for delta in report.deltas:
                    self._ledger.record(delta)
                if report.answer:
                    self._forget_control(report.answer.control_id)
                self._stats = self._earlier + report.stats if self._restarts else report.stats
                if not restarting:
                    self._release()
            self._report(report)
            if raised and restarting:
                self.on_failure(life, raised)

    def on_failure(self, life: "_Life", cause: str) -> None:
        with self._reporting:
            with self._lock:
                if life is not self._life:
                    return
                self._life = None
                self._earlier = self._stats = self._stats.totals()
                self._futile_lives += 1
                culprit, answers = self._ledger.on_death(), self._fail_controls(cause)
            if barriers := sorted(self._listener.restart_barriers):
                self._give_up(f"{cause}, and it cannot be restarted: {', '.join(barriers)}")
                return
            if self._futile_lives >= MOST_FUTILE_LIVES:
                self._give_up(f"{cause}; {MOST_FUTILE_LIVES} engines in a row have done no work")
                return
            _logger.error("%s; restarting the engine", cause)
            deltas = []
            if culprit:
                error = f"it ended the engine again when it ran alone ({cause})"
                _logger.error("a request has failed: %s", error)
                deltas.append(Delta(culprit, 0, finish_reason="error", error=error))
            self._report(Report(deltas, self._stats))
            for answer in answers:
                self._report(Report([], self._stats, answer=answer))
        threading.Thread(
            target=self._recover, args=(cause,), name="octavo-restart", daemon=True
        ).start()

    def _recover(self, cause: str) -> None:
        began = time.monotonic()
        for pause in PAUSES:
            self._client.close()
            if self._closed.wait(pause):
                return
            try:
                self._load()
            except Exception as error:
                failure = error
                if not self._closed.is_set():
                    _logger.error("the engine did not restart: %s", error)
            else:
                _logger.info("the engine is back after %.1f s", time.monotonic() - began)
                return
        self._client.close()
        self._give_up(f"{cause}, and {len(PAUSES)} restarts failed: {failure}")

    def _load(self) -> None:
        """Start an engine, and keep reporting the queue while that loads."""
        with self._lock:
            if self._closed.is_set():
                raise ValueError("its client is closed")
            client = self._client = self._restart(self._limits)
        life = _Life(self, self._listener)
        try:
            with ThreadPoolExecutor(1, "octavo-restart") as thread:
                loading = thread.submit(client.open, life)
                # Counts naps, not the clock, so that a suspended machine is no stall.
                for _ in range(int(self._load_seconds / IDLE_REPORT_SECONDS)):
                    if wait([loading], IDLE_REPORT_SECONDS).done:
                        break
                    self._report(Report([], self._stats))
                else:
                    client.close()
                    raise ValueError(f"it did not load in {self._load_seconds:.0f} s")
                loading.result()
        except BaseException:
            life.begun.set()
            raise
        self._restarts += 1
        self._begin(life)
        self._report(Report([], self._stats))

    def _begin(self, life: "_Life") -> None:
        with self._lock:
            if not self._closed.is_set():
                self._life = life
                for control in self._controls.values():
                    self._client.send(control)
                self._release()
        life.begun.set()

    def _release(self) -> None:
        for request in self._ledger.release() if self._life else ():
            self._client.send(request)

    def _fail_controls(self, cause: str) -> list[Answer]:
        """The answers to the controls that have now seen two deaths. The others are sent again."""
        self._control_deaths.update(self._controls.keys())
        failed = [number for number, deaths in self._control_deaths.items() if deaths > 1]
        for number in failed:
            self._forget_control(number)
        return [Answer(number, error=cause) for number in failed]

    def _forget_control(self, number: int) -> None:
        del self._controls[number], self._control_deaths[number]

    def _report(self, report: Report) -> None:
        """Pass a report on, with the figures of all engines so far and of the requests held."""
        with self._reporting:
            with self._lock:
                stats = replace(
                    self._stats,
                    waiting=self._stats.waiting + self._ledger.held_sequences,
                    restarts=self._restarts,
                    recovering=int(not self._life or self._ledger.holds_back),
                )
            self._listener.on_report(replace(report, stats=stats))

    def _give_up(self, reason: str) -> None:
        if not self._closed.is_set():
            _logger.error("%s", reason)
            self._listener.on_failure(reason)


class _Life:
    """The `Listener` of one engine, by which the last words of an earlier one are told apart."""

    def __init__(self, recovery: Recovery, listener: Listener) -> None:
        self._recovery = recovery
        self.restart_barriers: Set[str] = listener.restart_barriers
        self.reports = 0
        self.begun = threading.Event()
        """Set once the recovery has taken this engine on, or turned it down."""

    def on_report(self, report: Report) -> None:
        self.begun.wait()
        self._recovery.on_report(self, report)

    def on_failure(self, reason: str) -> None:
        self.begun.wait()
        self._recovery.on_failure(self, reason)
