"""Middleware for where a request arrives: under a proxy's path, or on a port of its own."""

from starlette.types import ASGIApp, Receive, Scope, Send


class RootPath:
    """Middleware that names the path under which a proxy publishes the app.

    uvicorn's own setting would put it before every path, even one that the proxy left whole.
    """

    def __init__(self, app: ASGIApp, path: str) -> None:
        self._app, self._path = app, path.rstrip("/")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app({**scope, "root_path": self._path}, receive, send)


class OtherPort:
    """Middleware that hands whatever arrives on one port of the server to another app."""

    def __init__(self, app: ASGIApp, port: int, other: ASGIApp) -> None:
        self._app, self._port, self._other = app, port, other

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        _, port = scope.get("server") or (None, None)
        await (self._other if port == self._port else self._app)(scope, receive, send)
