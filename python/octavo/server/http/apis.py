"""What the HTTP layer needs to know of an API, and which API a request calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from fastapi import APIRouter
from starlette.responses import Response
from starlette.routing import Route, compile_path
from starlette.types import Scope

from octavo.frontend.outputs.builder import RequestFault
from octavo.server.bodies import Json
from octavo.server.endpoint import Endpoint
from octavo.server.errors import ApiError

_RETRY = {"Retry-After": "1"}
_NO_RETRY = {"X-Should-Retry": "false"}  # The SDKs would send a request that ends engines again.


class KeyHeader(NamedTuple):
    """A header that carries an API key, after `prefix`. Both ignore case."""

    name: str
    prefix: str = ""


BEARER = KeyHeader("Authorization", "Bearer ")
X_API_KEY = KeyHeader("x-api-key")


@dataclass(frozen=True, kw_only=True)
class Api:
    """One protocol: its routes, where its clients put their key, and the shape of its errors."""

    endpoints: Sequence[Endpoint[Any]]
    router: APIRouter
    """The routes that take no body."""
    key_headers: Sequence[KeyHeader]
    error_body: Callable[[ApiError], Json]

    @property
    def paths(self) -> list[str]:
        routes = [route for route in self.router.routes if isinstance(route, Route)]
        return [each.path for each in self.endpoints] + [route.path for route in routes]

    def error_response(
        self, error: Exception, headers: Mapping[str, str] | None = None
    ) -> Response:
        failure = ApiError.of(error)
        headers = _RETRY if failure.status == 429 else headers
        headers = _NO_RETRY if isinstance(error, RequestFault) else headers
        return json_response(self.error_body(failure), failure.status, headers)


class Apis:
    """The APIs of one server. The first that has a path answers for it, and else the default."""

    def __init__(self, apis: Sequence[Api]) -> None:
        self.all = apis
        self.default = apis[0]
        self._patterns = [(compile_path(path)[0], api) for api in apis for path in api.paths]

    def called(self, scope: Scope) -> Api:
        """The API of a request. Middleware needs to know before the request is routed."""
        path = scope["path"]  # A proxy may or may not have removed the root path.
        paths = path, path.removeprefix(scope.get("root_path", ""))
        found = (api for each in paths for pattern, api in self._patterns if pattern.match(each))
        return next(found, self.default)


def json_response(
    content: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")
