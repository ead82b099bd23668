"""The driver's side of its ranks: commands to all of them, a reply from each, and their deaths."""

import itertools
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Protocol

from msgspec import msgpack

from octavo.core.step import ExecutorFailed
from octavo.core.system.channel import HEARTBEAT_SECONDS, Channel, Deadline, Outbox
from octavo.core.system.progress import note_progress
from octavo.core.transfers import OnOutcome
from octavo.executor.wire import Command, Placement, Reply

# How long to gather failures before naming one. A dead rank's peers fail too, and may say so first.
_GATHER_SECONDS = 0.5


class Launcher(Protocol):
    """The owner of the ranks' processes, in each of which it has started `worker.serve`."""

    placements: list[Placement]
    sockets: list[socket.socket]

    def cause_of_death(self, rank: int) -> str: ...

    def close(self) -> None:
        """End every rank, whatever state it is in."""


class WorkerGroup:
    """The ranks of one engine. Once one of them fails, all are ended and every call raises."""

    def __init__(self, launcher: Launcher, silence_limit: float) -> None:
        self._launcher = launcher
        channels = [Channel(each) for each in launcher.sockets]
        self._outbox = Outbox(channels)
        self._ranks = range(len(channels))
        self._command_ids = itertools.count(1)
        self._decoder = msgpack.Decoder(Reply)
        self._changed = threading.Condition()
        self._replies: list[dict[int, Reply]] = [{} for _ in self._ranks]
        self._errors: dict[int, str] = {}
        self._deaths: dict[int, str] = {}
        self._failure: str | None = None
        self._closed = self._progressed = False
        self.on_outcome: dict[int, OnOutcome] = {}
        """By rank: who gets its outcomes."""
        silent = f"silent for {silence_limit:g} s, so it is frozen or cut off"
        for rank, channel in enumerate(channels):
            channel.send(msgpack.encode(rank))
            channel.expect(life=Deadline(silence_limit, silent))
            channel.listen(partial(self._on_reply, rank), partial(self._on_lost, rank))

    def command(self, command: Command) -> int:
        """Send a command to every rank, and return its id."""
        return self.command_each({tuple(self._ranks): command})

    def command_each(self, commands: Mapping[tuple[int, ...], Command]) -> int:
        """Send each command to its ranks, all or none of them, and return their one id."""
        self.check()
        command_id, messages = next(self._command_ids), dict[int, bytes]()
        for ranks, command in commands.items():
            messages |= dict.fromkeys(ranks, msgpack.encode((command_id, command)))
        self._outbox.put_each(messages)
        return command_id

    def replies(
        self, command_id: int, seconds: float, task: str, ranks: Sequence[int] = ()
    ) -> list[Reply]:
        """Wait for the replies of these ranks, or of all. Their earlier ones are dropped.

        The `seconds` begin anew whenever a rank reports progress.
        """
        ranks = ranks or self._ranks
        waited = 0.0  # Counts naps, not the clock, so that a suspended driver sees no stall.
        with self._changed:
            while late := [rank for rank in ranks if command_id not in self._replies[rank]]:
                if self._progressed:
                    waited, self._progressed = 0.0, False
                    note_progress()
                if self._errors or self._deaths or self._failure or waited > seconds:
                    break
                waited += 0 if self._changed.wait(HEARTBEAT_SECONDS) else HEARTBEAT_SECONDS
            else:
                found = [self._replies[rank][command_id] for rank in ranks]
                for rank in ranks:
                    own = self._replies[rank]
                    self._replies[rank] = {i: r for i, r in own.items() if i > command_id}
                return found
        self.check()
        raise self._fail(dict.fromkeys(late, f"did not {task} within {seconds:g} s"))

    def check(self) -> None:
        """Raise `ExecutorFailed` if a rank has failed."""
        if self._failure:
            raise ExecutorFailed(self._failure)
        if self._errors or self._deaths:
            time.sleep(_GATHER_SECONDS)
            raise self._fail(dict(self._deaths or self._errors))

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._failure = self._failure or "the ranks have been closed"
        self._outbox.close()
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

    def _on_reply(self, rank: int, message: bytes) -> None:
        reply = self._decoder.decode(message)
        if reply.outcome:
            self.on_outcome.get(rank, lambda _: None)(reply.outcome)
            return
        with self._changed:
            if reply.fatal:
                self._errors[rank] = reply.error or ""
            elif reply.progress:
                self._progressed = True
            else:
                self._replies[rank][reply.command_id] = reply
            self._changed.notify_all()

    def _on_lost(self, rank: int, missed: str | None) -> None:
        if rank in self._errors:  # It has said why.
            return
        self._deaths[rank] = missed or "its channel closed"  # The launcher may be slow to say more.
        cause = missed or self._launcher.cause_of_death(rank)
        with self._changed:
            self._deaths[rank] = cause
            self._changed.notify_all()
