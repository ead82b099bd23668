"""A reply as Anthropic's message, whole or as a stream of events."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from octavo.server.anthropic.bodies import MessagesBody
from octavo.server.anthropic.errors import error_body
from octavo.server.anthropic.signatures import signature_of
from octavo.server.bodies import Json
from octavo.server.chat.blocks import Block, BlockWriter
from octavo.server.chat.turn import ChatTurn
from octavo.server.context import RequestContext
from octavo.server.endpoint import EventStream, named_events

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(BlockWriter):
    """Runs one turn, and writes its message."""

    def __init__(self, context: RequestContext, body: MessagesBody, turn: ChatTurn) -> None:
        super().__init__(len(turn.prepared.request.prompt))
        self._turn = turn
        self._head = {
            "id": f"msg_{context.id}",
            "type": "message",
            "role": "assistant",
            "model": body.model or context.service.names[0],
        }
        self._hides_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._eager = {
            tool.name for tool in body.tools if tool.eager_input_streaming and body.stream
        }
        self._started = False

    async def whole(self) -> Json:
        async with aclosing(self._turn.run(self.render)) as updates:
            async for _ in updates:
                pass
        content = list(map(self._content, self.blocks))
        return self._head | self._stop() | {"content": content, "usage": self._usage()}

    def stream(self) -> EventStream:
        return EventStream(
            self._events(),
            on_error=lambda error: named_events([error_body(error)]),
            keep_alive=lambda: self._framed([{"type": "ping"}]),
        )

    async def _events(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self._turn.run(self.render)) as updates:
            async for events in updates:
                yield self._framed(events)
        last = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield self._framed([last, {"type": "message_stop"}])

    def _framed(self, events: list[Json]) -> bytes:
        """The start waits for the first token, which tells what was cached, or else for a ping."""
        if not self._started:
            self._started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = self._head | empty | {"usage": self._usage() | {"output_tokens": 0}}
            events = [{"type": "message_start", "message": message}, *events]
        return named_events(events)

    def holds(self, name: str) -> bool:
        """Clients complete open JSON by themselves, and would run half of a call."""
        return name not in self._eager

    def opened(self, block: Block) -> Iterator[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def extended(self, block: Block, piece: str) -> Iterator[Json]:
        if not (block.kind == "reasoning" and self._hides_thinking):
            yield _delta(block, *_DELTAS[block.kind], piece)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield _delta(block, "signature_delta", "signature", self._content(block)["signature"])
        yield {"type": "content_block_stop", "index": block.index}

    def _content(self, block: Block) -> Json:
        if block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_thinking else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature_of(hidden)}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        arguments = block.arguments()
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}

    def _stop(self) -> Json:
        assert self.finish
        called = any(each.kind == "call" and each.arguments() is not None for each in self.blocks)
        if self.is_cut_short:
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(sequence := self.finish.stopped_by, str) and not called:
            return {"stop_reason": "stop_sequence", "stop_sequence": sequence}
        return {"stop_reason": "tool_use" if called else "end_turn", "stop_sequence": None}

    def _usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated_tokens,
        }


def _delta(block: Block, kind: str, key: str, value: str) -> Json:
    delta = {"type": kind, key: value}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
