"""Web pages, and clients with different keys."""

import asyncio
import json
from unittest import mock

import pytest
from starlette.datastructures import Headers

from octavo.server.app import build_app
from octavo.server.options import HttpOptions
from tests.server.running import KEY

SHORT = {"prompt": list(range(3000, 3040)), "max_tokens": 1}


@pytest.mark.parametrize("origin", ["https://other.example", "http://app.example", "null", ""])
def test_a_foreign_page_cannot_start_a_request(server, origin):
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "text/plain"}
    response = server.fetch("/v1/completions", SHORT, headers | {"Origin": origin})
    assert response.status == 403 and "--allowed-origins" in response.data.decode()
    for origin in "https://app.example", server.url:
        assert server.fetch("/v1/completions", SHORT, headers | {"Origin": origin}).status == 200


REBOUND = {"Host": "evil.example:8000"}
SAME = {"Sec-Fetch-Site": "same-origin"}


@pytest.mark.parametrize(
    ("options", "request_line", "headers", "admitted"),
    [
        ({}, "GET /version", {}, True),
        ({}, "GET /version", {"Host": "[::1]:8000"}, True),
        ({}, "GET /version", {"Host": "host.docker.internal:8000"}, True),
        ({}, "GET /version", {"Origin": "http://localhost:3000"}, False),
        ({}, "GET /version", {"Origin": "http://["}, False),
        ({}, "GET /version", REBOUND, False),
        ({}, "GET /health", REBOUND, True),
        ({}, "POST /version", REBOUND | SAME | {"Origin": "http://evil.example:8000"}, False),
        ({}, "POST /version", {"Host": "proxy.example"}, True),
        ({}, "POST /version", SAME | {"Origin": "https://proxy.example"}, True),
        ({"host": "0.0.0.0"}, "GET /version", {"Host": "llm.example"}, True),
        ({"host": "0.0.0.0"}, "POST /", REBOUND | {"Origin": "http://evil.example:8000"}, False),
        ({"api_key": ["k"]}, "GET /version", {"Host": "proxy.example"}, True),
        ({"allowed_origins": ["https://p.example"]}, "GET /", {"Host": "p.example"}, True),
        ({"allowed_origins": ["https://P.io:443/"]}, "GET /", {"Origin": "https://p.io"}, True),
        ({"allowed_origins": ['["*"]']}, "GET /version", {"Origin": "null"}, True),
    ],
)
def test_which_pages_get_in(options, request_line, headers, admitted):
    app = build_app(mock.MagicMock(llm=mock.AsyncMock()), mock.MagicMock(), HttpOptions(**options))
    method, path = request_line.split()
    scope = {"type": "http", "scheme": "http", "method": method, "path": path, "query_string": b""}
    scope["headers"] = Headers({"Host": "localhost:8000"} | headers).raw
    asyncio.run(app(scope, mock.AsyncMock(), send := mock.AsyncMock()))
    assert (send.call_args_list[0].args[0]["status"] != 403) == admitted


@pytest.mark.parametrize("allowed", [False, True])
def test_credentials_are_allowed_only_if_asked_and_for_named_origins(allowed):
    options = HttpOptions(allowed_origins=["https://p.io"], allow_credentials=allowed)
    app = build_app(mock.MagicMock(llm=mock.AsyncMock()), mock.MagicMock(), options)
    scope = {"type": "http", "scheme": "http", "method": "GET", "path": "/version"}
    scope |= {"query_string": b"", "headers": Headers({"Origin": "https://p.io"}).raw}
    asyncio.run(app(scope, mock.AsyncMock(), send := mock.AsyncMock()))
    headers = Headers(raw=send.call_args_list[0].args[0]["headers"])
    assert ("access-control-allow-credentials" in headers) == allowed
    for anyone in '["*"]', "null":
        with pytest.raises(ValueError, match="name each origin"):
            HttpOptions(allowed_origins=[anyone], allow_credentials=True)


@pytest.mark.parametrize("salt", [None, "s" * 1_000_000], ids=["unsalted", "salted"])
def test_keys_share_no_cached_prefix(server, salt):
    def cached(key):
        body = {"prompt": list(range(4000, 4040)), "max_tokens": 1, "cache_salt": salt}
        response = server.fetch("/v1/completions", body, {"Authorization": f"Bearer {key}"})
        return json.loads(response.data)["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in (KEY, "other", KEY, "other")] == [0, 0, 32, 32]
