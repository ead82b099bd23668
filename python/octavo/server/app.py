"""The ASGI app: every API's routes, behind the checks of key and origin."""

from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import octavo
from octavo.core.outputs import GenerationError
from octavo.server.anthropic.api import anthropic_api
from octavo.server.endpoint import Endpoint
from octavo.server.errors import ApiError
from octavo.server.http import status
from octavo.server.http.addresses import OtherPort, RootPath
from octavo.server.http.apis import Api, Apis
from octavo.server.http.auth import RequireKey
from octavo.server.http.origins import RequireOrigin, is_loopback
from octavo.server.http.responses import EndpointResponse
from octavo.server.metrics import Metrics
from octavo.server.openai.api import openai_api
from octavo.server.options import HttpOptions
from octavo.server.service import Service
from octavo.server.training import routes as training

APIS = [openai_api, anthropic_api]
"""What makes each API that is served. The first is the default."""


def build_app(service: Service, metrics: Metrics, options: HttpOptions) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        version=octavo.__version__,
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
        docs_url=None,  # These pages run scripts from another site.
        redoc_url=None,
        exception_handlers=_handlers(),
    )
    app.state.apis = apis = Apis([make(service) for make in APIS])
    app.include_router(status.router(service))
    if options.metrics_port is None:
        app.include_router(status.metrics_router(metrics))
    if options.enable_training_routes:
        app.include_router(training.router(service))
    _add_routes(app, service, apis)
    _add_middleware(app, apis, options)
    if options.metrics_port is not None:
        other = _metrics_app(service, metrics, apis, options)
        app.add_middleware(OtherPort, port=options.metrics_port, other=other)
    return app


def _metrics_app(service: Service, metrics: Metrics, apis: Apis, options: HttpOptions) -> FastAPI:
    """The app of `metrics_port`. It asks for no key, since routers' scrapers have none."""
    app = FastAPI(openapi_url=None, exception_handlers=_handlers())
    app.state.apis = apis
    app.include_router(status.metrics_router(metrics))
    app.include_router(status.router(service))
    app.add_middleware(RequireOrigin, apis=apis, allowed=(), private=is_loopback(options.host))
    return app


def _add_routes(app: FastAPI, service: Service, apis: Apis) -> None:
    for api in apis.all:
        app.include_router(api.router)
    endpoints = [(api, endpoint) for api in apis.all for endpoint in api.endpoints]
    schemas, components = msgspec.json.schema_components(
        [endpoint.body.schema_type() for _, endpoint in endpoints],
        ref_template="#/components/schemas/{name}",
    )
    for (api, endpoint), schema in zip(endpoints, schemas, strict=True):
        _add_endpoint(app, service, api, endpoint, schema)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)


def _add_endpoint(
    app: FastAPI, service: Service, api: Api, endpoint: Endpoint[Any], schema: Any
) -> None:
    async def respond() -> Response:
        return EndpointResponse(service, api, endpoint)

    media_type = "multipart/form-data" if endpoint.form else "application/json"
    body = {"required": True, "content": {media_type: {"schema": schema}}}
    name = endpoint.answer.__name__
    app.post(endpoint.path, name=name, openapi_extra={"requestBody": body})(respond)


def _add_middleware(app: FastAPI, apis: Apis, options: HttpOptions) -> None:
    """From the innermost to the outermost."""
    if keys := options.keys():
        app.add_middleware(RequireKey, apis=apis, keys=keys)
    if origins := options.origins():  # Outside the key, since a browser's preflight carries none.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_credentials=options.allow_credentials,
        )
    private = is_loopback(options.host) and not (keys or options.root_path)
    app.add_middleware(RequireOrigin, apis=apis, allowed=origins, private=private)
    if options.root_path:
        app.add_middleware(RootPath, path=options.root_path)


def _handlers() -> dict[Any, Any]:
    return dict.fromkeys([HTTPException, ApiError, GenerationError], _on_error)


async def _on_error(request: Request, error: Exception) -> Response:
    api: Api = request.app.state.apis.called(request.scope)
    if isinstance(error, HTTPException):
        routes = request.app.openapi_url or "Octavo's docs/reference/http.md"
        failure = ApiError(error.status_code, f"{error.detail}; {routes} lists the routes")
        return api.error_response(failure, error.headers)
    return api.error_response(error)
