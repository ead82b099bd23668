"""A connection between two processes that notices when the other has died, frozen or stalled."""

import os
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

HEARTBEAT_SECONDS = 0.25


class Deadline(NamedTuple):
    """How long the peer may take, and what to report if it takes longer."""

    seconds: float
    cause: str


class Channel:
    """One end of a socket that carries messages, each as one frame of bytes.

    There are two signals. A message shows that the peer makes progress. An empty frame, the
    heartbeat that each end sends from a thread, shows only that its process is alive.
    """

    def __init__(self, stream: socket.socket) -> None:
        stream.setblocking(True)
        self._socket = stream
        # A descriptor of its own, which `close` cannot take from under a thread that uses it.
        self._frames = Connection(os.dup(stream.fileno()))
        self._writing = threading.Lock()
        self._ended = threading.Event()
        self._ending = threading.Lock()
        # The clock counts the watchdog's naps, so that Ctrl-Z or a suspended machine is no stall.
        self._clock = self._last_frame = 0.0
        self._expected: tuple[float, Deadline | None, Deadline | None] = 0.0, None, None
        _start(self._beat, "heartbeat")

    def send(self, message: bytes) -> None:
        """Write a message on this thread, waiting while the peer is slow to read."""
        with self._writing, suppress(OSError):  # The reading side reports a lost peer.
            self._frames.send_bytes(message)

    def receive(self) -> bytes | None:
        """Wait for the next message, before `listen` is called. None once the peer is gone."""
        with suppress(EOFError, OSError):
            while True:
                frame = self._frames.recv_bytes()
                self._last_frame = self._clock
                if frame:
                    return frame
        return None

    def listen(
        self, on_message: Callable[[bytes], None], on_lost: Callable[[str | None], None]
    ) -> None:
        """Hand each message to `on_message`, on a thread.

        `on_lost` is called at most once, and not after `close`. Its argument is the cause of the
        deadline that the peer missed, or None if the connection ended.
        """
        self._on_message, self._on_lost = on_message, on_lost
        _start(self._read, "read")
        _start(self._watch, "watch")

    def expect(self, *, life: Deadline | None = None, progress: Deadline | None = None) -> None:
        """Replace the deadlines.

        `life` bounds the time between any two frames. `progress` bounds the time until the next
        call of this method, which `on_message` is to make.
        """
        self._expected = self._clock, life, progress

    def close(self) -> None:
        """End the connection, which the peer notices."""
        self._end()
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _beat(self) -> None:
        while not self._ended.is_set():
            self.send(b"")
            self._ended.wait(HEARTBEAT_SECONDS)

    def _read(self) -> None:
        try:
            while message := self.receive():
                self._on_message(message)
        finally:
            self._lose(None)

    def _watch(self) -> None:
        while not self._ended.wait(HEARTBEAT_SECONDS):
            self._clock += HEARTBEAT_SECONDS
            since, life, progress = self._expected
            for deadline, start in (life, self._last_frame), (progress, since):
                if deadline and self._clock - start > deadline.seconds:
                    self._lose(deadline.cause)

    def _lose(self, cause: str | None) -> None:
        if self._end():
            self._on_lost(cause)

    def _end(self) -> bool:
        """Stop the heartbeat and the watchdog. True for the first caller only."""
        self._ended.set()
        return self._ending.acquire(blocking=False)


class Outbox:
    """A queue of messages that a thread sends, in order, to each of some channels.

    `put` never waits. Ctrl-C cannot cut a message in two, or let it reach only some channels.
    """

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = channels
        self._messages: SimpleQueue[Mapping[int, bytes] | None] = SimpleQueue()
        _start(self._write, "write")

    def put(self, message: bytes) -> None:
        self.put_each(dict.fromkeys(range(len(self._channels)), message))

    def put_each(self, messages: Mapping[int, bytes]) -> None:
        """Queue a message of its own for each of some channels, by their numbers."""
        self._messages.put(messages)

    def close(self) -> None:
        """Close the channels. Messages that are still queued are dropped."""
        self._messages.put(None)
        for channel in self._channels:
            channel.close()

    def _write(self) -> None:
        for messages in iter(self._messages.get, None):
            for index, message in messages.items():
                self._channels[index].send(message)


def _start(loop: Callable[[], None], name: str) -> None:
    threading.Thread(target=loop, name=f"octavo-{name}", daemon=True).start()
