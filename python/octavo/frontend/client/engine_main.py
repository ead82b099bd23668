"""The main function of an engine's own process. `EngineProcess` is the parent's side.

Messages are MessagePack. The child receives `EngineOptions`, and answers with its `Limits`. After
that, requests, aborts and controls come in and reports go out. A string in the place of the limits
or of a report is the error that ends the engine.
"""

from contextlib import closing
from typing import TypeAlias

from msgspec import msgpack

from octavo.core.messages import Abort, Control, Request, Sampling
from octavo.core.options import EngineOptions
from octavo.core.repeats import Repeats, Shortened
from octavo.core.step import ExecutorFailed
from octavo.core.system.channel import Channel
from octavo.core.system.imports import importing
from octavo.core.system.processes import join_parent
from octavo.frontend.client.engine_loop import Inbox, run_engine

_Incoming: TypeAlias = Shortened[Request] | Abort | Control


def request_repeats() -> Repeats[Request]:
    """The large fields that consecutive requests may share."""
    return Repeats(sampling=Sampling(), grammar=None)


def main() -> None:
    channel = join_parent()
    if (message := channel.receive()) is None:
        return
    options, replica = msgpack.decode(message, type=tuple[EngineOptions, int])

    with importing():
        from octavo.frontend.client.launch import start_engine

    try:
        engine = start_engine(options, replica=replica)
    except ValueError as error:
        _send_error(channel, error)
        return
    channel.send(msgpack.encode(engine.limits))
    try:
        run_engine(engine, _inbox(channel), lambda report: channel.send(msgpack.encode(report)))
    except ExecutorFailed as error:
        _send_error(channel, error)


def _inbox(channel: Channel) -> Inbox:
    """A queue of the parent's messages, which ends when the channel does."""
    inbox, repeats = Inbox(), request_repeats()
    decoder = msgpack.Decoder(_Incoming)

    def on_message(encoded: bytes) -> None:
        message = decoder.decode(encoded)
        inbox.put(repeats.restore(*message) if isinstance(message, tuple) else message)

    channel.listen(on_message, on_lost=lambda _: inbox.put(None))
    return inbox


def _send_error(channel: Channel, error: Exception) -> None:
    with closing(channel):
        channel.send(msgpack.encode(str(error)))
