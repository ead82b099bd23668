"""Limits on a connection that has not yet sent a whole request. uvicorn sets none."""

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

_MAX_WAITING = 8192
_MAX_WAITING_BYTES = 64 << 20
_HEADER_OVERHEAD = 128  # Bytes that Python's objects add to each.
_SPARE_FILES = 256


class Lobby:
    """The connections that have yet to complete a request, oldest first.

    Each has `seconds` to do so, however slowly it drips. When they are too many, or their heads too
    large, the oldest make room, so that those who send nothing cannot keep anybody out.
    """

    def __init__(self, capacity: int, seconds: float = IDLE_SECONDS) -> None:
        """`capacity` counts the connections that are being answered too."""
        self._capacity = capacity
        self._seconds = seconds
        self._deadlines: OrderedDict[Connection, asyncio.TimerHandle] = OrderedDict()
        self._sizes: Counter[Connection] = Counter()
        self._size = 0

    def enter(self, connection: "Connection") -> None:
        """Or go to the back, with a new deadline."""
        if earlier := self._deadlines.pop(connection, None):
            earlier.cancel()
        deadline = connection.loop.call_later(self._seconds, self._expel, connection)
        crowded = len(connection.connections) > self._capacity
        if len(self._deadlines) >= (1 if crowded else _MAX_WAITING):
            self._expel(next(iter(self._deadlines)))
        self._deadlines[connection] = deadline

    def charge(self, connection: "Connection", size: int) -> None:
        """Count bytes of a head against the room that all share."""
        if connection in self._deadlines:
            self._sizes[connection] += size
            self._size += size
        while self._size > _MAX_WAITING_BYTES:
            self._expel(next(iter(self._sizes)))

    def leave(self, connection: "Connection") -> None:
        if deadline := self._deadlines.pop(connection, None):
            deadline.cancel()
        self._size -= self._sizes.pop(connection, 0)

    def _expel(self, connection: "Connection") -> None:
        self.leave(connection)
        connection.transport.close()


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1, which on its own buffers a header of any size for any time."""

    def __init__(
        self, *arguments: Any, lobby: Lobby, error_body: Callable[[ApiError], Json], **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self._lobby = lobby
        self._error_body = error_body
        self._room = MAX_HEAD_BYTES
        """What the parser may still take before it next has something to show for it."""
        self._kept = 0
        """The bytes of the piece being parsed that are no body."""
        self._refused = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._lobby.enter(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lobby.leave(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        while data and not (self._refused or self.transport.is_closing()):
            piece, data = data[: self._room], data[self._room :]
            self._room -= len(piece)
            self._kept = len(piece)
            super().data_received(piece)
            self._lobby.charge(self, self._kept)
            if not self._room:
                self._refuse()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) < MAX_HEADERS:
            super().on_header(name, value)
            self._lobby.charge(self, _HEADER_OVERHEAD)
        else:
            self._refuse()

    def on_headers_complete(self) -> None:
        if not self._refused:
            self._room = MAX_HEAD_BYTES
            super().on_headers_complete()
            if not self.pipeline:
                self._lobby.enter(self)

    def on_body(self, body: bytes) -> None:
        if not self._refused:
            self._room = MAX_HEAD_BYTES
            self._kept -= len(body)
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._refused:
            self._room = MAX_HEAD_BYTES
            super().on_message_complete()
            if not self.cycle.response_complete:
                self._lobby.leave(self)

    def on_response_complete(self) -> None:
        is_last = not self.pipeline
        super().on_response_complete()
        if is_last and not self.transport.is_closing():
            self._lobby.enter(self)

    def _refuse(self) -> None:
        """Answer 431, and discard what follows: closing on unread bytes would lose the answer."""
        if self._refused:
            return
        self._refused = True
        if self.cycle and not self.cycle.response_complete:  # It cannot speak out of turn.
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
    """Raise this process's limit on open files, often 1,024, and return what that leaves."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return max(soft - _SPARE_FILES, soft // 2)
