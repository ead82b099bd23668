"""Limits on connections that have not yet sent a whole request. uvicorn sets none.

A request's head is its first line and its headers.
"""

import asyncio
import resource
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from octavo.server.bodies import Json
from octavo.server.errors import ApiError

IDLE_SECONDS = 180
"""Longer than clients and proxies keep idle connections, so that none sends into a closing one."""
MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256

_MAX_PENDING = 8192
_MAX_PENDING_BYTES = 64 << 20
_HEADER_OVERHEAD = 128  # Bytes that Python's objects add to each.
_SPARE_FILES = 256


class PendingConnections:
    """The connections that have yet to complete a request, oldest first.

    Each has `seconds` to do so, however slowly it sends. When there are too many, or their heads
    are too large, the oldest are closed, so that silent clients cannot keep anybody out.
    """

    def __init__(self, capacity: int, seconds: float = IDLE_SECONDS) -> None:
        """`capacity` is the most connections, including those that are being answered."""
        self._capacity = capacity
        self._seconds = seconds
        self._deadlines: OrderedDict[Connection, asyncio.TimerHandle] = OrderedDict()
        self._sizes: Counter[Connection] = Counter()
        self._size = 0

    def add(self, connection: "Connection") -> None:
        """Start a connection's deadline. One that is already pending becomes the newest."""
        if earlier := self._deadlines.pop(connection, None):
            earlier.cancel()
        deadline = connection.loop.call_later(self._seconds, self._close, connection)
        crowded = len(connection.connections) > self._capacity
        if len(self._deadlines) >= (1 if crowded else _MAX_PENDING):
            self._close(next(iter(self._deadlines)))
        self._deadlines[connection] = deadline

    def charge(self, connection: "Connection", size: int) -> None:
        """Count bytes of a head against the limit for all pending connections together."""
        if connection in self._deadlines:
            self._sizes[connection] += size
            self._size += size
        while self._size > _MAX_PENDING_BYTES:
            self._close(next(iter(self._sizes)))

    def remove(self, connection: "Connection") -> None:
        if deadline := self._deadlines.pop(connection, None):
            deadline.cancel()
        self._size -= self._sizes.pop(connection, 0)

    def _close(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.transport.close()


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 with limits. On its own it buffers a header of any size for any time."""

    def __init__(
        self,
        *arguments: Any,
        pending: PendingConnections,
        error_body: Callable[[ApiError], Json],
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._pending = pending
        self._error_body = error_body
        self._room = MAX_HEAD_BYTES
        """The bytes that the parser may still take before it must yield a head or some body."""
        self._head_bytes = 0
        """The bytes of the piece being parsed that are not part of a body."""
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._pending.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pending.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not (self._refused or self.transport.is_closing()):
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            self._head_bytes = len(piece)
            super().data_received(piece)
            self._pending.charge(self, self._head_bytes)
            if not self._room:
                self._refuse()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < MAX_HEADERS:
            super().on_header(name, value)
            self._pending.charge(self, _HEADER_OVERHEAD)
        else:
            self._refuse()

    def on_headers_complete(self) -> None:
        if not self._refused:
            self._room = MAX_HEAD_BYTES
            super().on_headers_complete()
            if not self.pipeline:
                self._pending.add(self)

    def on_body(self, body: bytes) -> None:
        if not self._refused:
            self._room = MAX_HEAD_BYTES
            self._head_bytes -= len(body)
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._refused:
            self._room = MAX_HEAD_BYTES
            super().on_message_complete()
            if not self.cycle.response_complete:
                self._pending.remove(self)

    def on_response_complete(self) -> None:
        is_last = not self.pipeline
        super().on_response_complete()
        if is_last and not self.transport.is_closing():
            self._pending.add(self)

    def _refuse(self) -> None:
        """Answer 431, and discard what follows: closing on unread bytes would lose the answer."""
        if self._refused:
            return
        self._refused = True
        if self.cycle and not self.cycle.response_complete:  # An earlier answer is under way.
            self.transport.close()
            return
        message = f"the request has over {MAX_HEADERS} headers or {MAX_HEAD_BYTES} bytes of them"
        body = msgspec.json.encode(self._error_body(ApiError(431, f"{message}; send less")))
        self.transport.write(
            b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n"
            b"content-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        if self.transport.can_write_eof():
            self.transport.write_eof()


def room_for_connections() -> int:
    """Raise the limit on open files, often 1,024, and return how many may be connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return max(soft - _SPARE_FILES, soft // 2)
