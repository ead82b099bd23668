"""The API key. It guards whatever is not /health, so that no new route can forget it."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.server.errors import ApiError
from octavo.server.http.exchange import error_response


class RequireKey:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        # Digests have one length, so the comparison's time does not even tell the key's.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or is_health_check(scope):
            await self._app(scope, receive, send)
        elif tenant := self._tenant(scope):
            await self._app({**scope, "auth": tenant}, receive, send)
        else:
            message = "send a valid API key, as the header Authorization: Bearer KEY"
            refusal = error_response(ApiError(401, message, code="invalid_api_key"))
            await refusal(scope, receive, send)

    def _tenant(self, scope: Scope) -> int | None:
        """The number of the request's key, from 1."""
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(key.strip()).digest()
        matches = [hmac.compare_digest(digest, known) for known in self._digests]
        return matches.index(True) + 1 if scheme.lower() == b"bearer" and any(matches) else None


def is_health_check(scope: Scope) -> bool:
    return scope["path"] in ("/health", scope.get("root_path", "") + "/health")
