"""One rank: it carries out the driver's orders until the channel closes.

Nothing here imports torch at the top, so that heartbeats begin at once.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NoReturn

from msgspec import msgpack

from octavo.core.system.processes import join_parent
from octavo.executor.wire import HEARTBEAT_SECONDS, Command, Reply

_logger = logging.getLogger("octavo")


class _Line:
    """Threads do all the waiting, so that a GPU's next step starts before the last is fetched."""

    def __init__(self, channel: Connection) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self.commands: SimpleQueue[bytes] = SimpleQueue()
        self.replies: SimpleQueue[tuple[int, Callable[[], Reply]]] = SimpleQueue()
        for loop in self._read, self._reply, self._beat:
            threading.Thread(target=loop, daemon=True).start()

    def fail(self, error: BaseException) -> NoReturn:
        """The ranks are out of step now, so there is no going on."""
        if not isinstance(error, ValueError):
            _logger.error("this rank failed", exc_info=error)
        text = str(error) if isinstance(error, ValueError) else f"raised {error!r}"
        self._send(msgpack.encode(Reply(error=text, fatal=True)))
        os._exit(1)

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self.commands.put(self._channel.recv_bytes())
        os._exit(0)  # Even from inside a collective that will never end.

    def _reply(self) -> None:
        try:
            for ticket, collect in iter(self.replies.get, None):
                reply = collect()
                reply.ticket = ticket
                self._send(msgpack.encode(reply))
        except Exception as error:
            self.fail(error)

    def _beat(self) -> None:
        while True:
            self._send(b"")
            time.sleep(HEARTBEAT_SECONDS)

    def _send(self, frame: bytes) -> None:
        with self._lock, suppress(OSError):  # The reader ends the process.
            self._channel.send_bytes(frame)


def serve(channel: Connection) -> NoReturn:
    """The first frame is this rank's number, and each of the others a ticket and an order."""
    line = _Line(channel)
    try:
        from octavo.executor.rank import Rank

        rank = Rank(msgpack.decode(line.commands.get(), type=int))
        decoder = msgpack.Decoder(tuple[int, Command])
        while True:
            ticket, command = decoder.decode(line.commands.get())
            if collect := rank.execute(command):
                line.replies.put((ticket, collect))
    except BaseException as error:
        line.fail(error)


def main() -> None:
    serve(join_parent())
