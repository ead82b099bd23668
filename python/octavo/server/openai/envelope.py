"""The JSON around the choices of a completion or a chat completion, whole or streamed."""

import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from operator import itemgetter
from typing import Any

import msgspec

from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import EventStream
from octavo.server.errors import ApiError
from octavo.server.generation import Usage
from octavo.server.openai.bodies import GenerationBody, StreamOptions
from octavo.server.openai.errors import error_body

# No comments and no CRLF between events: some clients lose what follows them.
_EVENT = b"data: %b\n\n"
DONE = _EVENT % b"[DONE]"

Rendered = tuple[list[tuple[int, msgspec.Raw]], Usage]
"""One output: its choices as JSON, each with its index, and the usage so far."""


def encoded(value: Any) -> msgspec.Raw:
    """A large part of a response, which the event loop then only has to copy."""
    return msgspec.Raw(msgspec.json.encode(value))


def rendered(choices: Iterable[Json], usage: Usage) -> Rendered:
    """Encode choices one at a time. Handling all their objects at once would hold the GIL long."""
    return [(choice["index"], encoded(choice)) for choice in choices], usage


class Envelope:
    """Wraps one request's choices with its id, model and usage. `kind` is OpenAI's `object`."""

    def __init__(self, context: RequestContext, body: GenerationBody, id_prefix: str) -> None:
        self._id = f"{id_prefix}-{context.id}"
        self._model = body.model or context.service.names[0]
        self._options = body.stream_options or StreamOptions()
        if context.service.options.enable_force_include_usage:
            self._options = StreamOptions(include_usage=True, continuous_usage_stats=True)

    async def whole(self, kind: str, outputs: AsyncGenerator[Rendered, None]) -> Json:
        async with aclosing(outputs):
            everything = [output async for output in outputs]
        indexed = sorted((each for choices, _ in everything for each in choices), key=itemgetter(0))
        _, usage = everything[-1]
        choices = [choice for _, choice in indexed]
        return self._head(kind) | {"choices": choices, "usage": _usage(usage)}

    def stream(
        self, kind: str, outputs: AsyncGenerator[Rendered, None], opening: Json | None = None
    ) -> EventStream:
        """`opening` has further fields for the first chunk."""
        return EventStream(self._chunks(kind, outputs, opening or {}), error_events)

    async def _chunks(
        self, kind: str, outputs: AsyncGenerator[Rendered, None], opening: Json
    ) -> AsyncGenerator[bytes, None]:
        head, options = self._head(kind), self._options
        async with aclosing(outputs):
            async for choices, usage in outputs:
                for _, choice in choices:
                    chunk, opening = head | {"choices": [choice]} | opening, {}
                    if options.include_usage:
                        chunk["usage"] = _usage(usage) if options.continuous_usage_stats else None
                    yield event(chunk)
        if options.include_usage:
            yield event(head | {"choices": [], "usage": _usage(usage)})
        yield DONE

    def _head(self, kind: str) -> Json:
        return {"id": self._id, "object": kind, "created": int(time.time()), "model": self._model}


def event(data: Json) -> bytes:
    return _EVENT % msgspec.json.encode(data)


def error_events(error: ApiError) -> bytes:
    return event(error_body(error)) + DONE


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
