"""The driver's end of its ranks' channels: orders to all, replies from each, and their deaths."""

import itertools
import os
import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Protocol

from msgspec import msgpack

from octavo.core.step import ExecutorFailed
from octavo.executor.wire import HEARTBEAT_SECONDS, Command, Placement, Reply

_WITNESS_SECONDS = 0.5  # A rank's peers notice its death too, and may speak first.


class Launcher(Protocol):
    """Has started `worker.serve` for each rank."""

    placements: list[Placement]
    sockets: list[socket.socket]

    def cause_of_death(self, rank: int) -> str: ...

    def close(self) -> None:
        """End every rank, whatever state it is in."""


class WorkerGroup:
    """Threads do all the reading and writing, so that Ctrl-C can never cut a frame in two.

    Deadlines count their own naps, not the clock, so that a suspended driver sees no stall.
    """

    def __init__(self, launcher: Launcher, silence_limit: float) -> None:
        self._launcher = launcher
        self._channels = [Connection(os.dup(each.fileno())) for each in launcher.sockets]
        self._ranks = range(len(self._channels))
        self._tickets = itertools.count(1)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._replies: list[dict[int, Reply]] = [{} for _ in self._ranks]
        self._silence = [0.0 for _ in self._ranks]
        self._errors: dict[int, str] = {}
        self._deaths: dict[int, str] = {}
        self._failure: str | None = None
        self._closed = threading.Event()
        for rank, channel in enumerate(self._channels):
            channel.send_bytes(msgpack.encode(rank))
            threading.Thread(target=self._read, args=[rank], daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._watch, args=[silence_limit], daemon=True).start()

    def command(self, command: Command) -> int:
        self.check()
        ticket = next(self._tickets)
        self._outbox.put(msgpack.encode((ticket, command)))
        return ticket

    def replies(self, ticket: int, seconds: float, task: str) -> list[Reply]:
        """By rank. Replies to earlier tickets are dropped."""
        waited = 0.0
        with self._changed:
            while late := [rank for rank in self._ranks if ticket not in self._replies[rank]]:
                if self._errors or self._deaths or self._failure or waited > seconds:
                    break
                waited += 0 if self._changed.wait(HEARTBEAT_SECONDS) else HEARTBEAT_SECONDS
            else:
                found = [replies[ticket] for replies in self._replies]
                self._replies = [
                    {t: r for t, r in own.items() if t > ticket} for own in self._replies
                ]
                return found
        self.check()
        raise self._fail(dict.fromkeys(late, f"did not {task} within {seconds:g} s"))

    def check(self) -> None:
        if self._failure:
            raise ExecutorFailed(self._failure)
        if self._errors or self._deaths:
            time.sleep(_WITNESS_SECONDS)
            raise self._fail(dict(self._deaths or self._errors))

    def close(self) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        self._failure = self._failure or "the ranks have been closed"
        self._outbox.put(None)
        for each in self._launcher.sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._launcher.close()

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self._launcher.placements[rank].host}"

    def _fail(self, causes: dict[int, str]) -> ExecutorFailed:
        names: dict[str, list[str]] = {}
        for rank, cause in sorted(causes.items()):
            names.setdefault(cause, []).append(self.name(rank))
        self._failure = "; ".join(f"{', '.join(each)}: {cause}" for cause, each in names.items())
        self.close()
        return ExecutorFailed(self._failure)

    def _read(self, rank: int) -> None:
        decoder = msgpack.Decoder(Reply)
        with suppress(EOFError, OSError):
            while True:
                frame = self._channels[rank].recv_bytes()
                self._silence[rank] = 0.0
                if frame:
                    self._note(rank, decoder.decode(frame))
        if rank not in self._errors and not self._closed.is_set():
            self._deaths[rank] = "its channel closed"
            self._died(rank, self._launcher.cause_of_death(rank))

    def _note(self, rank: int, reply: Reply) -> None:
        with self._changed:
            if reply.fatal:
                self._errors[rank] = reply.error or ""
            else:
                self._replies[rank][reply.ticket] = reply
            self._changed.notify_all()

    def _died(self, rank: int, cause: str) -> None:
        with self._changed:
            self._deaths[rank] = cause
            self._changed.notify_all()

    def _write(self) -> None:
        for frame in iter(self._outbox.get, None):
            for channel in self._channels:
                with suppress(OSError):  # Its reader says why.
                    channel.send_bytes(frame)

    def _watch(self, limit: float) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            for rank in self._ranks:
                self._silence[rank] += HEARTBEAT_SECONDS
                if self._silence[rank] > limit and rank not in self._errors | self._deaths:
                    self._died(rank, f"silent for {limit:g} s, so it is frozen or cut off")
