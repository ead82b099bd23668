"""An engine in a process of its own, so that HTTP and tokenising never hold its GIL.

The two ends share a socket pair, and frames of MessagePack. The child hears `EngineOptions` and
answers with its limits or a refusal. After that, requests and aborts go in and reports come out.
Nothing here imports torch: the child can load the model while the parent imports the rest.
"""

import atexit
import fcntl
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from msgspec import Struct, msgpack

from octavo.core.messages import Abort, Report, Request
from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.frontend.engine_link import HEARTBEAT_SECONDS, Inbox, Listener, run_engine

# Without the working folder on its path, the child imports exactly what the parent would.
_CHILD = f"import sys; del sys.path[0]; from {__name__} import main; main()"
_CLOSE_SECONDS = 5

_logger = logging.getLogger("octavo")


class _Greeting(Struct):
    limits: Limits | None = None
    refusal: str | None = None


class EngineProcess:
    """Starts loading at once. An engine that is silent for `step_timeout` seconds is killed."""

    def __init__(self, options: EngineOptions, step_timeout: float) -> None:
        self._step_timeout = step_timeout
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._ended = threading.Event()
        self._loaded = self._stalled = False
        self._silence = 0.0
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _CHILD, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._channel = Connection(ours.detach())
        self._outbox.put(msgpack.encode(options))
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
        self._outbox.put(msgpack.encode(message))

    def close(self) -> None:
        atexit.unregister(self.close)
        self._ended.set()
        self._outbox.put(msgpack.encode(None))
        self._outbox.put(None)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS if self._loaded else 0)
        self._process.kill()
        self._process.communicate()

    def _write(self) -> None:
        with suppress(OSError):  # The reader says why.
            for frame in iter(self._outbox.get, None):
                self._channel.send_bytes(frame)

    def _read(self, listener: Listener) -> None:
        decoder = msgpack.Decoder(Report)
        with suppress(EOFError, OSError):
            while True:
                listener.on_report(decoder.decode(self._channel.recv_bytes()))
                self._silence = 0.0
        if not self._ended.is_set():
            self._ended.set()
            cause = self._cause_of_death()
            _logger.error("%s; restart the server", cause)
            listener.on_failure(cause)

    def _watch(self) -> None:
        # Counts its own naps, not the clock, so that Ctrl-Z or a suspended machine is no stall.
        while not self._ended.wait(HEARTBEAT_SECONDS):
            self._silence += HEARTBEAT_SECONDS
            if self._silence > self._step_timeout + HEARTBEAT_SECONDS:
                self._stalled = True
                self._process.kill()

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self._process.kill()
        code = self._process.wait()
        if self._stalled:
            return f"the engine finished no step in {self._step_timeout:g} s (step_timeout)"
        if code >= 0:
            return f"the engine's process exited with status {code}"
        hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
        return f"the engine's process was ended by signal {-code}{hint}"


def main() -> None:
    """The child."""
    _die_with_parent()
    # A terminal or a service manager signals both processes. The parent drains, and then ends us.
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: None)
    channel = Connection(int(sys.argv[1]))
    os.set_inheritable(channel.fileno(), False)
    options = msgpack.decode(channel.recv_bytes(), type=EngineOptions)

    from octavo.frontend.launch import start_engine

    try:
        engine = start_engine(options)
    except ValueError as error:
        channel.send_bytes(msgpack.encode(_Greeting(refusal=str(error))))
        return
    channel.send_bytes(msgpack.encode(_Greeting(engine.limits)))
    inbox = Inbox()
    threading.Thread(target=_fill, args=(inbox, channel), daemon=True).start()
    with suppress(BrokenPipeError):
        run_engine(engine, inbox, lambda report: channel.send_bytes(msgpack.encode(report)))


def _fill(inbox: Inbox, channel: Connection) -> None:
    decoder = msgpack.Decoder(Request | Abort | None)
    try:
        with suppress(EOFError, OSError):
            while message := decoder.decode(channel.recv_bytes()):
                inbox.put(message)
    finally:
        inbox.put(None)


def _die_with_parent() -> None:
    """Have Linux kill us when our stdin, a pipe that only the parent holds, closes.

    This needs nothing of this process, which may be loading or stuck. Elsewhere, the end of the
    channel stops the loop.
    """
    if sys.platform == "linux":
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
