"""Connections that send too much before their request, or nothing."""

import asyncio
import json
import socket
from contextlib import ExitStack
from functools import partial
from urllib.parse import urlsplit

import pytest
import uvicorn

from octavo.server.http.connections import Connection, PendingConnections
from octavo.server.openai.errors import error_body

GET = b"GET / HTTP/1.1\r\nhost: localhost\r\n\r\n"
POST = b"POST /tokenize HTTP/1.1\r\nauthorization: Bearer other\r\ncontent-length: 9\r\n\r\n"


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/health", {"X": "x" * 65_000}, 200),
        ("/health", {"X": "x" * 66_000}, 431),
        ("/health", {"X": "x" * 60_000_000}, 431),
        ("/health", {f"X-{i}": "" for i in range(300)}, 431),
        ("/health?" + "x" * 66_000, {}, 431),
    ],
    ids=["large", "larger", "huge", "many", "url"],
)
def test_the_head_of_a_request_is_limited(server, path, headers, status):
    response = server.fetch(path, headers=headers)
    assert response.status == status
    assert status == 200 or "65536 bytes" in json.loads(response.data)["error"]["message"]


def test_the_limit_is_for_each_request_of_a_connection(server):
    connection = server.send("/health", headers={})
    for _ in range(3):
        response = connection.getresponse()
        assert (response.status, response.read()) == (200, b"")
        connection.request("GET", "/health", b"x" * 100_000, {"X": "x" * 40_000})
    connection.close()


def test_bodies_that_never_come_take_no_place_in_the_queue(server):
    address = urlsplit(server.url)
    with ExitStack() as stack:
        for _ in range(70):
            each = stack.enter_context(socket.create_connection((address.hostname, address.port)))
            each.sendall(POST)
        server.json("/tokenize", {"prompt": "Hi"})


def run(pending, scenario):
    """Run a scenario against a server that answers once `release` is set."""

    async def main():
        async def app(scope, receive, send):
            await release.wait()
            await send({"type": "http.response.start", "status": 204})
            await send({"type": "http.response.body"})

        async def connect(sent=b""):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            writer.write(sent)
            writers.append(writer)
            while sent == GET and not server.server_state.tasks:
                await asyncio.sleep(0.01)
            return reader

        release, writers = asyncio.Event(), []
        http = partial(Connection, pending=pending, error_body=error_body)
        config = uvicorn.Config(
            app, http=http, lifespan="off", log_config=None, timeout_keep_alive=99
        )
        server = uvicorn.Server(config)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.wait_for(scenario(connect, release), 60)
            finally:
                release.set()
                server.should_exit = True
                await serving

    asyncio.run(main())


def test_a_connection_that_completes_no_request_is_closed():
    async def scenario(connect, release):
        busy = await connect(GET)
        others = [await connect(sent) for sent in (b"", GET[:-2], POST)]
        assert [await each.read() for each in others] == [b""] * 3
        release.set()
        assert (await busy.read()).startswith(b"HTTP/1.1 204")

    run(PendingConnections(capacity=100, seconds=0.5), scenario)


def test_the_oldest_silent_connections_make_room():
    async def scenario(connect, release):
        busy = await connect(GET)
        silent = [await connect() for _ in range(8)]
        assert [await each.read() for each in silent[:4]] == [b""] * 4
        newcomer = await connect(GET)
        release.set()
        assert b"204" in await busy.readline() and b"204" in await newcomer.readline()
        assert not silent[-1].at_eof()

    run(PendingConnections(capacity=4), scenario)


def test_unfinished_heads_share_a_limit(monkeypatch):
    async def scenario(connect, release):
        silent = await connect()
        oldest, *_, newest = [await connect(GET[:-2] + b"x: " + b"x" * 4000) for _ in range(3)]
        assert await oldest.read() == b""
        assert not (silent.at_eof() or newest.at_eof())

    monkeypatch.setattr("octavo.server.http.connections._MAX_PENDING_BYTES", 10_000)
    run(PendingConnections(capacity=100), scenario)
