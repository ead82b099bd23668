"""The response around the items, whole or as a stream of events, and storing it."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

import msgspec

from octavo.server.bodies import Json
from octavo.server.chat.turn import ChatTurn
from octavo.server.context import RequestContext
from octavo.server.endpoint import EventStream, named_events
from octavo.server.errors import ApiError
from octavo.server.openai.errors import error_body
from octavo.server.openai.responses.body import ResponsesBody
from octavo.server.openai.responses.items import Exchange
from octavo.server.openai.responses.output import ItemWriter
from octavo.server.openai.responses.store import ResponseStore, Stored, new_response_id


class ResponseEnvelope:
    """One response, from `created` to `completed`, `incomplete` or `failed`."""

    def __init__(
        self,
        context: RequestContext,
        store: ResponseStore,
        body: ResponsesBody,
        exchange: Exchange,
        turn: ChatTurn,
    ) -> None:
        self._context = context
        self._store = store if body.store else None
        self._inputs = exchange.items
        self._turn = turn
        self._id = new_response_id()  # Not from X-Request-Id, which may repeat.
        self._writer = ItemWriter(self._id, turn, exchange.callees)
        self._numbers = itertools.count()
        self._pending: Json = body.echo() | {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or context.service.names[0],
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    async def whole(self) -> Json:
        async with aclosing(self._turn.run(self._writer.render)) as updates:
            async for _ in updates:
                pass
        return await self._context.offload(self._finished)

    def stream(self) -> EventStream:
        # Codex counts only events against its timeout, so a comment would keep nothing alive.
        return EventStream(self._events(), self._failed, lambda: self._state("in_progress"))

    async def _events(self) -> AsyncGenerator[bytes, None]:
        yield self._state("created") + self._state("in_progress")
        async with aclosing(self._turn.run(self._writer.render)) as updates:
            async for events in updates:
                yield self._framed(events)
        response = await self._context.offload(self._finished)
        yield self._state(response["status"], response)

    def _state(self, name: str, response: Json | None = None) -> bytes:
        return self._framed([{"type": f"response.{name}", "response": response or self._pending}])

    def _framed(self, events: Iterable[Json]) -> bytes:
        return named_events(event | {"sequence_number": next(self._numbers)} for event in events)

    def _failed(self, error: ApiError) -> bytes:
        """OpenAI's SDK raises on the first of these events, and Codex reads only the second."""
        code = "invalid_prompt" if error.status < 500 else "server_error"
        failure = {"code": code, "message": str(error), "param": error.field}
        first = self._framed([{"type": "error"} | failure | error_body(error)])
        return first + self._state("failed", self._pending | {"status": "failed", "error": failure})

    def _finished(self) -> Json:
        """The final response, which is stored before the client can ask for it."""
        outputs = list(map(msgspec.json.encode, self._writer.items))
        response = self._pending | {
            "output": list(map(msgspec.Raw, outputs)),
            "usage": self._usage(),
        }
        if self._writer.is_cut_short:
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if self._store:
            stored = Stored(msgspec.json.encode(response), self._inputs, outputs)
            response["store"] = self._store.put(self._context.tenant, self._id, stored)
        return response

    def _usage(self) -> Json:
        usage, tokenizer = self._writer.usage, self._context.service.llm.requests.tokenizer
        reasoning = (block.text for block in self._writer.blocks if block.kind == "reasoning")
        reasoned = sum(len(tokenizer.encode(text, False)) for text in reasoning)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoned, usage.generated_tokens)},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
