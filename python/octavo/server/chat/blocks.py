"""A reply as a row of blocks, for the APIs that open, extend and close one block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from octavo.server.bodies import Json
from octavo.server.chat.events import ChatEvent, ChatUpdate, Finish, Text, ToolCall
from octavo.server.errors import ApiError
from octavo.server.generation import Usage


@dataclass
class Block:
    """A run of reasoning, a run of text, or one call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        """A call's arguments. None if they were cut short, or are no JSON object."""
        try:
            return msgspec.json.decode(self.text or "{}", type=dict)
        except (ValueError, RecursionError):
            return None


class BlockWriter(ABC):
    """Turns the updates of one reply into an API's events. A subclass writes the JSON.

    What has been streamed cannot be taken back. So a call that must not reach the client broken is
    held until it ends, and if it is broken, it becomes text.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self.blocks: list[Block] = []
        self.usage = Usage(prompt_tokens, 0, 0)
        self.finish: Finish | None = None
        self._open: Block | None = None
        self._held: Block | None = None

    @abstractmethod
    def holds(self, name: str) -> bool:
        """Whether a call of this function is held until it ends."""

    @abstractmethod
    def opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def extended(self, block: Block, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterator[Json]: ...

    @property
    def is_cut_short(self) -> bool:
        return self.finish is not None and self.finish.reason == "length"

    def render(self, update: ChatUpdate) -> list[Json]:
        self.usage = update.usage
        events = (event for reply in update.replies for event in reply.events)
        return [written for event in events for written in self._add(event)]

    def _add(self, event: ChatEvent) -> Iterator[Json]:
        if isinstance(event, Finish):
            if event.reason == "abort":  # Neither API has a word for it.
                raise ApiError(503, "the server aborted the request; send it again")
            self.finish = event
            yield from self._release()
            yield from self._close()
        elif isinstance(event, ToolCall):
            yield from self._add_call(event)
        else:
            yield from self._release()
            yield from self._say("text" if isinstance(event, Text) else "reasoning", event.text)

    def _add_call(self, event: ToolCall) -> Iterator[Json]:
        if event.name is not None:
            yield from self._release()
            yield from self._close()
            block = Block("call", len(self.blocks), event.id or "", event.name)
            if self.holds(event.name):
                self._held = block
            else:
                yield from self._begin(block)
        if self._held:
            self._held.pieces.append(event.arguments)
        else:
            yield from self._extend(event.arguments)

    def _release(self) -> Iterator[Json]:
        held, self._held = self._held, None
        if held and held.arguments() is None:
            yield from self._say("text", f"{held.name} {held.text}")
        elif held:
            yield from self._begin(replace(held, pieces=[]))
            yield from self._extend(held.text)

    def _say(self, kind: Literal["reasoning", "text"], text: str) -> Iterator[Json]:
        if not self._open or self._open.kind != kind:
            yield from self._close()
            yield from self._begin(Block(kind, len(self.blocks)))
        yield from self._extend(text)

    def _begin(self, block: Block) -> Iterator[Json]:
        self._open = block
        self.blocks.append(block)
        yield from self.opened(block)

    def _extend(self, piece: str) -> Iterator[Json]:
        assert self._open
        if piece:
            self._open.pieces.append(piece)
            yield from self.extended(self._open, piece)

    def _close(self) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            yield from self.closed(block)
