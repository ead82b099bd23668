"""API keys. They guard every path but the probes, so that no new route can forget them."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.server.errors import ApiError
from octavo.server.http.apis import Api, Apis, KeyHeader


class RequireKey:
    """Middleware that refuses a request with no valid key in a header that its API reads.

    It puts the key's number in the scope as `auth`. That comes from the key itself, and not from
    its place in the list: prefixes on disk outlive the server, and the next may have other keys.
    """

    def __init__(self, app: ASGIApp, apis: Apis, keys: Sequence[str]) -> None:
        self._app = app
        self._apis = apis
        # Digests all have one length, so a comparison's time does not even tell the key's length.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_health_check(scope):
            await self._app(scope, receive, send)
            return
        api = self._apis.called(scope)
        for header in api.key_headers:
            if tenant := self._tenant(scope, header):
                await self._app({**scope, "auth": tenant}, receive, send)
                return
        await _refusal(api)(scope, receive, send)

    def _tenant(self, scope: Scope, header: KeyHeader) -> int | None:
        """The number of the key in this header, if it holds a valid one."""
        value = dict(scope["headers"]).get(header.name.lower().encode(), b"")
        prefix = header.prefix.lower().encode()
        digest = hashlib.sha256(value[len(prefix) :].strip()).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        if not (value.lower().startswith(prefix) and any(matches)):
            return None
        return int.from_bytes(hashlib.sha256(digest).digest()[:8], "big") // 2 or 1


def _refusal(api: Api) -> ASGIApp:
    ways = " or ".join(f"{name}: {prefix}KEY" for name, prefix in api.key_headers)
    schemes = ", ".join(prefix.strip() or name for name, prefix in api.key_headers)
    error = ApiError(401, f"send a valid API key, as the header {ways}", code="invalid_api_key")
    return api.error_response(error, {"WWW-Authenticate": schemes})


def is_health_check(scope: Scope) -> bool:
    paths = scope["path"], scope["path"].removeprefix(scope.get("root_path", ""))
    return any(path in ("/health", "/ready") for path in paths)
