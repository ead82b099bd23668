"""Which web pages may call the server. Any page that its user opens can reach localhost."""

import ipaddress
import reprlib
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from octavo.server.errors import ApiError
from octavo.server.http.apis import Apis
from octavo.server.http.auth import is_health_check

_PRIVATE_DOMAINS = ".localhost", ".local", ".internal"


class RequireOrigin:
    """Middleware that refuses foreign pages. CORS alone would hide the answer, but do the work.

    To a browser, a page whose owner points its name at this machine (DNS rebinding) has the
    server's own origin. A POST names that origin, but a GET shows it only in `Host`. That header is
    checked if the server is `private`: on loopback, with no key and no known proxy.
    """

    def __init__(self, app: ASGIApp, apis: Apis, allowed: Collection[str], private: bool) -> None:
        self._app = app
        self._apis = apis
        self._allowed = allowed
        self._allowed_hosts = set(map(_host_of, allowed))
        self._private = private

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (origin := self._foreign(scope)) is not None:
            message = (
                f"pages of {reprlib.repr(origin)} may not call this server; "
                f"start it with their origin in --allowed-origins"
            )
            error = ApiError(403, message, code="origin_not_allowed")
            await self._apis.called(scope).error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _foreign(self, scope: Scope) -> str | None:
        """The origin of a request that must be refused."""
        if "*" in self._allowed:
            return None
        headers = Headers(scope=scope)
        if (origin := headers.get("origin")) is not None:
            return None if origin in self._allowed or _is_own(origin, headers) else origin
        if self._private and scope["method"] in ("GET", "HEAD") and not is_health_check(scope):
            origin = f"{scope['scheme']}://{headers.get('host', 'localhost')}"
            if not (_is_local(host := _host_of(origin)) or host in self._allowed_hosts):
                return origin
        return None


def _is_own(origin: str, headers: Headers) -> bool:
    """Whether a page came from the address that it calls, and its name cannot have been rebound."""
    scheme, _, address = origin.partition("://")
    # A proxy may have rewritten Host, but no page can forge Sec-Fetch-Site.
    is_same = address == headers.get("host") or headers.get("sec-fetch-site") == "same-origin"
    return is_same and (scheme == "https" or _is_local(_host_of(origin)))


def _host_of(origin: str) -> str:
    try:
        return urlsplit(origin).hostname or ""
    except ValueError:
        return ""


def _is_local(host: str) -> bool:
    """Whether a host is an IP address, or a name that no public DNS server answers for."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return bool(host) and ("." not in host or host.endswith(_PRIVATE_DOMAINS))
    return True


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
