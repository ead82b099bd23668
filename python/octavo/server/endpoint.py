"""Routes that take a body, apart from how the body reaches them."""

import reprlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple

import msgspec

from octavo.server.bodies import B, Json
from octavo.server.context import RequestContext
from octavo.server.errors import ApiError


class EventStream(NamedTuple):
    """A streamed answer, as server-sent events that the route has framed in its API's way."""

    events: AsyncGenerator[bytes, None]
    on_error: Callable[[ApiError], bytes]
    """Gives the last events if `events` raises. A stream that just ends passes for a success."""
    keep_alive: Callable[[], bytes] | None = None
    """Gives the events that break a long silence, such as that of a long prompt's prefill."""


def named_events(events: Iterable[Json]) -> bytes:
    """Server-sent events, each of which is named by its `type`."""
    return b"".join(
        b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
        for event in events
    )


Answer = Json | EventStream | str


@dataclass(frozen=True)
class Endpoint(Generic[B]):
    """A route that takes JSON or a `form`, and gives JSON, a stream of events, or plain text."""

    path: str
    body: type[B]
    answer: Callable[[RequestContext, B], Awaitable[Answer]]
    form: bool = False

    async def __call__(self, context: RequestContext, fields: Json) -> Answer:
        """Check the body, find the model or adapter that it names, and answer."""
        body = await context.offload(self.body.read, fields)
        context.id, context.priority = body.request_id or context.id, body.priority
        names = context.service.names
        context.adapter = context.service.adapters.get(body.model or "")
        if body.model and body.model not in names and not context.adapter:
            raise ApiError(
                404,
                f"the model {reprlib.repr(body.model)} is not served here; use {names[0]!r}",
                "model",
                "model_not_found",
            )
        return await self.answer(context, body)
