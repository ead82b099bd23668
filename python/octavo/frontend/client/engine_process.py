"""An engine in a process of its own, so that HTTP and tokenising never hold its GIL.

The two ends share a socket pair, and frames of MessagePack. The child hears `EngineOptions` and
answers with its limits or a refusal. After that, requests and aborts go in and reports come out,
or last of all a text that says why a rank failed. Nothing here imports torch: the child can load
the model while the parent imports the rest.
"""

import atexit
import logging
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TypeAlias

from msgspec import Struct, msgpack

from octavo.core.messages import Abort, Report, Request, Sampling
from octavo.core.options import EngineOptions
from octavo.core.repeats import Repeats, Shortened
from octavo.core.step import ExecutorFailed, Limits
from octavo.core.system.processes import Child, join_parent
from octavo.frontend.client.base import Listener
from octavo.frontend.client.engine_loop import IDLE_REPORT_SECONDS, Inbox, run_engine

_logger = logging.getLogger("octavo")


class _Greeting(Struct):
    limits: Limits | None = None
    refusal: str | None = None


class EngineProcess:
    """Starts loading at once. An engine that is silent for `step_timeout` seconds is killed."""

    def __init__(self, options: EngineOptions, step_timeout: float, replica: int = 0) -> None:
        self._step_timeout = step_timeout
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._sending, self._repeats = threading.Lock(), _repeats()
        self._ended = threading.Event()
        self._loaded = False
        self._last_words: str | None = None
        self._silence = 0.0
        parallel = options.parallel
        # With ranks it computes nothing, and Ray would reserve its share of cores for each of them.
        self._child = Child(__name__, 1 if parallel.has_workers else parallel.data_parallel_size)
        self._channel = Connection(self._child.socket.detach())
        self._outbox.put(msgpack.encode((options, replica)))
        threading.Thread(target=self._write, name="octavo-write", daemon=True).start()
        atexit.register(self.close)

    def open(self, listener: Listener) -> Limits:
        try:
            greeting = msgpack.decode(self._channel.recv_bytes(), type=_Greeting)
        except (EOFError, OSError):
            greeting = _Greeting(refusal=f"{self._cause_of_death()} while loading the model")
        if greeting.limits is None:
            raise ValueError(greeting.refusal)
        self._loaded = True
        threading.Thread(
            target=self._read, args=[listener], name="octavo-read", daemon=True
        ).start()
        threading.Thread(target=self._watch, name="octavo-watch", daemon=True).start()
        return greeting.limits

    def send(self, message: Request | Abort) -> None:
        if isinstance(message, Abort):
            self._outbox.put(msgpack.encode(message))
            return
        with self._sending, self._repeats.shorten([message]) as (shortened,):
            self._outbox.put(msgpack.encode(shortened))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ended.set()
        self._outbox.put(msgpack.encode(None))
        self._outbox.put(None)
        if not self._loaded:
            self._child.end(patience=0)
        self._child.end()

    def _write(self) -> None:
        with suppress(OSError):  # The reader says why.
            for frame in iter(self._outbox.get, None):
                self._channel.send_bytes(frame)

    def _read(self, listener: Listener) -> None:
        decoder = msgpack.Decoder(Report | str)
        with suppress(EOFError, OSError):
            while isinstance(heard := decoder.decode(self._channel.recv_bytes()), Report):
                listener.on_report(heard)
                self._silence = 0.0
            self._last_words = heard
        if not self._ended.is_set():
            self._ended.set()
            cause = self._cause_of_death()
            _logger.error("%s; restart the server", cause)
            listener.on_failure(cause)

    def _watch(self) -> None:
        # Counts its own naps, not the clock, so that Ctrl-Z or a suspended machine is no stall.
        while not self._ended.wait(IDLE_REPORT_SECONDS):
            self._silence += IDLE_REPORT_SECONDS
            if self._silence > self._step_timeout + IDLE_REPORT_SECONDS:
                self._last_words = (
                    f"the engine finished no step in {self._step_timeout:g} s (step_timeout)"
                )
                self._child.end(patience=0)

    def _cause_of_death(self) -> str:
        ending = self._child.end()
        return self._last_words or f"the engine's process {ending}"


def main() -> None:
    """The child."""
    channel = join_parent()
    options, replica = msgpack.decode(channel.recv_bytes(), type=tuple[EngineOptions, int])

    from octavo.frontend.client.launch import start_engine

    try:
        engine = start_engine(options, replica=replica)
    except ValueError as error:
        channel.send_bytes(msgpack.encode(_Greeting(refusal=str(error))))
        return
    channel.send_bytes(msgpack.encode(_Greeting(engine.limits)))
    inbox = Inbox()
    threading.Thread(target=_fill, args=(inbox, channel), daemon=True).start()
    with suppress(BrokenPipeError):
        try:
            run_engine(engine, inbox, lambda report: channel.send_bytes(msgpack.encode(report)))
        except ExecutorFailed as error:
            channel.send_bytes(msgpack.encode(str(error)))


_Frame: TypeAlias = Shortened[Request] | Abort | None


def _repeats() -> Repeats[Request]:
    return Repeats(sampling=Sampling(), grammar=None)


def _fill(inbox: Inbox, channel: Connection) -> None:
    decoder, repeats = msgpack.Decoder(_Frame), _repeats()
    try:
        with suppress(EOFError, OSError):
            while message := decoder.decode(channel.recv_bytes()):
                inbox.put(message if isinstance(message, Abort) else repeats.restore(*message))
    finally:
        inbox.put(None)
