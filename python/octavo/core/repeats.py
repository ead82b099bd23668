"""Sending what consecutive messages share only once.

The prompts of one call, and the samples of one prompt, share a `Sampling` that may list the whole
vocabulary. Sent and decoded for each, it would take gigabytes.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import replace

Message = TypeVar("Message", bound=Struct)
Shortened = tuple[Message, list[str]]
"""A message, and the fields in which it repeats the one before."""


class Repeats(Generic[Message]):
    """A filter that leaves out the fields which a message shares with the one before.

    The sender calls `shorten` and the receiver `restore`. Each must see every message, in order.
    """

    def __init__(self, **blanks: Any) -> None:
        """Takes the fields that may repeat, each with a small value to send in its place."""
        self._blanks = blanks
        self._last: dict[str, Any] = {}

    @contextmanager
    def shorten(self, messages: Iterable[Message]) -> Iterator[list[Shortened[Message]]]:
        """Yield the messages to send. If the block raises, the next message is sent in full."""
        last, self._last, shortened = self._last, {}, []
        for message in messages:
            repeated = [name for name, value in last.items() if getattr(message, name) is value]
            blanks = {name: self._blanks[name] for name in repeated}
            shortened.append((replace(message, **blanks), repeated))
            last = self._fields(message)
        yield shortened
        self._last = last

    def restore(self, message: Message, repeated: list[str]) -> Message:
        message = replace(message, **{name: self._last[name] for name in repeated})
        self._last = self._fields(message)
        return message

    def _fields(self, message: Message) -> dict[str, Any]:
        return {name: getattr(message, name) for name in self._blanks}
