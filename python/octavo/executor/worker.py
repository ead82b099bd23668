"""The main loop of a rank's process, which runs the driver's commands until the channel closes.

Nothing here imports torch at the top, so that heartbeats begin at once.
"""

import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import NoReturn

from msgspec import msgpack

from octavo.core.system.channel import Channel
from octavo.core.system.processes import join_parent
from octavo.core.system.progress import reporting_progress
from octavo.executor.wire import Command, Reply

_logger = logging.getLogger("octavo")

_Pending = SimpleQueue[tuple[int, Callable[[], Reply]]]
"""The commands that have been started: each one's id, and a function that waits for its reply."""


def serve(channel: Channel) -> NoReturn:
    """The first message is this rank's number, and each of the others an id and a command."""
    commands: SimpleQueue[bytes] = SimpleQueue()
    # The exit works even while the main thread is in a collective that will never end.
    channel.listen(commands.put, on_lost=lambda _: os._exit(0))
    pending = _Pending()
    threading.Thread(target=_send_replies, args=(channel, pending), daemon=True).start()
    try:
        from octavo.executor.rank import Rank

        rank = Rank(
            msgpack.decode(commands.get(), type=int),
            lambda outcome: channel.send(msgpack.encode(Reply(outcome=outcome))),
        )
        decoder = msgpack.Decoder(tuple[int, Command])
        with reporting_progress(lambda: channel.send(msgpack.encode(Reply(progress=True)))):
            while True:
                command_id, command = decoder.decode(commands.get())
                if collect := rank.execute(command):
                    pending.put((command_id, collect))
    except BaseException as error:
        _fail(channel, error)


def main() -> None:
    serve(join_parent())


def _send_replies(channel: Channel, pending: _Pending) -> None:
    """Wait for results on a thread, so that a GPU's next step starts before the last is fetched."""
    try:
        while True:
            command_id, collect = pending.get()
            reply = collect()
            reply.command_id = command_id
            channel.send(msgpack.encode(reply))
    except Exception as error:
        _fail(channel, error)


def _fail(channel: Channel, error: BaseException) -> NoReturn:
    """Report the error and exit: the ranks are out of step now, so there is no going on."""
    if not isinstance(error, ValueError):
        _logger.error("this rank failed", exc_info=error)
    text = str(error) if isinstance(error, ValueError) else f"raised {error!r}"
    channel.send(msgpack.encode(Reply(error=text, fatal=True)))
    os._exit(1)
