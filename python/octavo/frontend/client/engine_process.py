"""A client of an engine in a child process, where HTTP and tokenising never hold its GIL.

`engine_main` is the child's side. Nothing here imports torch, so that the child can load the model
while the parent imports the rest.
"""

import atexit
import threading

from msgspec import msgpack

from octavo.core.messages import EngineInput, Report, Request
from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.core.system.channel import Channel, Deadline, Outbox
from octavo.core.system.processes import EXIT_SECONDS, Child
from octavo.core.transfers import FLUSH_SECONDS
from octavo.frontend.client import engine_main
from octavo.frontend.client.base import Listener
from octavo.frontend.client.engine_loop import IDLE_REPORT_SECONDS

_CONTROL_TIMEOUTS = 12  # An hour by default, which is what ranks get to load a model.


class EngineProcess:
    """An `EngineClient` whose engine is a child process, which starts loading at once.

    An engine that sends no report for `step_timeout` seconds is killed. A `Control` may take many
    times as long, provided that the process shows that it is alive.
    """

    def __init__(self, options: EngineOptions, step_timeout: float, replica: int = 0) -> None:
        self._step = Deadline(
            step_timeout + IDLE_REPORT_SECONDS,
            f"the engine finished no step in {step_timeout:g} s (step_timeout)",
        )
        self._control = Deadline(
            limit := _CONTROL_TIMEOUTS * step_timeout,
            f"the engine answered no control in {limit:g} s ({_CONTROL_TIMEOUTS} * step_timeout)",
        )
        self._sending, self._repeats = threading.Lock(), engine_main.request_repeats()
        self._decoder = msgpack.Decoder(Report | str)
        self._loaded = False
        self._exit_seconds = EXIT_SECONDS + (
            FLUSH_SECONDS if options.offload.kv_offloading_dir else 0
        )
        self._fatal_error: str | None = None
        parallel = options.parallel
        # An engine with ranks computes nothing, and Ray would reserve its cores for each rank.
        siblings = 1 if parallel.has_workers else parallel.engines
        self._child = Child(engine_main.__name__, siblings, replica)
        self._channel = Channel(self._child.socket)
        self._outbox = Outbox([self._channel])
        self._outbox.put(msgpack.encode((options, replica)))
        atexit.register(self.close)

    def open(self, listener: Listener) -> Limits:
        if (message := self._channel.receive()) is None:
            raise ValueError(f"the engine's process {self._child.end()} while loading the model")
        limits = msgpack.decode(message, type=Limits | str)
        if isinstance(limits, str):
            raise ValueError(limits)
        self._loaded, self._listener = True, listener
        self._channel.expect(progress=self._step)
        self._channel.listen(self._on_message, self._on_lost)
        return limits

    def send(self, message: EngineInput) -> None:
        if not isinstance(message, Request):
            self._outbox.put(msgpack.encode(message))
            return
        with self._sending, self._repeats.shorten([message]) as (shortened,):
            self._outbox.put(msgpack.encode(shortened))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._outbox.close()
        if not self._loaded:
            self._child.end(patience=0)
        self._child.end(self._exit_seconds)

    def _on_message(self, message: bytes) -> None:
        report = self._decoder.decode(message)
        if isinstance(report, str):
            self._fatal_error = report
            return
        if report.in_control:
            self._channel.expect(life=self._step, progress=self._control)
        else:
            self._channel.expect(progress=self._step)
        self._listener.on_report(report)

    def _on_lost(self, missed: str | None) -> None:
        ending = self._child.end(patience=0) if missed else self._child.end()
        self._listener.on_failure(missed or self._fatal_error or f"the engine's process {ending}")
