"""One request to an endpoint over HTTP: its body in, and JSON, text or events out."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from octavo.server.bodies import REQUEST_ID, Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint, EventStream
from octavo.server.errors import ApiError
from octavo.server.http.apis import Api, json_response
from octavo.server.service import Service

KEEP_ALIVE_SECONDS = 10.0

_UPLOAD_SECONDS = 120


class EndpointResponse(Response):
    """A response that reads the body and does the work as it is sent.

    One call thus spans the whole request, and can cancel the work if the client hangs up.
    """

    def __init__(self, service: Service, api: Api, endpoint: Endpoint[Any]) -> None:
        super().__init__()
        self._service = service
        self._api = api
        self._endpoint = endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            context = RequestContext(self._service, scope.get("auth", 0))
            raw = await read_body(context, request)
            # Only now, or bodies that never come could fill the queue.
            with context:
                answer = asyncio.create_task(self._answer(context, raw, request, send))
                hang_up = asyncio.ensure_future(receive())  # After the body, nothing else comes.
                hang_up.add_done_callback(lambda _: answer.cancel())
                try:
                    await asyncio.wait([answer])
                finally:
                    hang_up.cancel()
                if not answer.cancelled():
                    answer.result()
        except ClientDisconnect:
            return
        except Exception as error:
            await self._api.error_response(error)(scope, receive, send)

    async def _answer(
        self, context: RequestContext, raw: bytes, request: Request, send: Send
    ) -> None:
        form_type = request.headers.get("content-type", "") if self._endpoint.form else None
        fields = await context.parse(raw, form_type) | _header_fields(request)
        answer = await self._endpoint(context, fields)
        if isinstance(answer, dict | str):
            kind = PlainTextResponse if isinstance(answer, str) else json_response
            response = kind(answer, headers={"x-request-id": context.id})
            await response(request.scope, request.receive, send)
        else:
            await _send_events(answer, context.id, send)


def _header_fields(request: Request) -> Json:
    """The fields that a gateway may set in headers. They override the body's."""
    fields = {}
    if REQUEST_ID.fullmatch(given := request.headers.get("x-request-id", "")):
        fields["request_id"] = given
    if given := request.headers.get("x-vllm-priority", ""):
        fields["priority"] = given
    return fields


async def read_body(context: RequestContext, request: Request) -> bytes:
    async def read() -> bytes:
        context.check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            context.check_size(len(body))
        return bytes(body)

    try:
        return await asyncio.wait_for(read(), _UPLOAD_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(408, f"the body did not arrive within {_UPLOAD_SECONDS} s") from None


async def _send_events(stream: EventStream, request_id: str, send: Send) -> None:
    headers = [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),
        (b"x-request-id", request_id.encode()),
    ]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    body, ending = _EventBody(send), b""
    pings = asyncio.create_task(body.keep_alive(stream.keep_alive)) if stream.keep_alive else None
    try:
        async with aclosing(stream.events) as events:
            async for event in events:
                await body.write(event)
    except Exception as error:
        ending = stream.on_error(ApiError.of(error))
    finally:
        if pings:
            pings.cancel()
    await send({"type": "http.response.body", "body": ending})


class _EventBody:
    """The body of a stream of events, which knows how long it has been silent."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._written_at = time.monotonic()

    async def write(self, events: bytes) -> None:
        if events:
            self._written_at = time.monotonic()
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def keep_alive(self, events: Callable[[], bytes]) -> None:
        while True:
            if (left := self._written_at + KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(left)
            else:
                await self.write(events())
