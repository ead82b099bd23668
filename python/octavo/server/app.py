"""Puts routes and middleware together."""

import os
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

import octavo
from octavo.core.outputs import GenerationError
from octavo.server.endpoint import Endpoint
from octavo.server.errors import ApiError
from octavo.server.http import status
from octavo.server.http.auth import RequireKey
from octavo.server.http.exchange import Exchange, error_response, json_response
from octavo.server.http.origins import RequireOrigin, is_loopback
from octavo.server.metrics import Metrics
from octavo.server.openai.routes import ENDPOINTS, lora, transcriptions
from octavo.server.options import HttpOptions
from octavo.server.service import Service


def build_app(service: Service, metrics: Metrics, options: HttpOptions) -> FastAPI:
    app = FastAPI(
        title="Octavo",
        version=octavo.__version__,
        root_path=options.root_path.rstrip("/"),
        docs_url=None,  # These pages run scripts from another site.
        redoc_url=None,
        exception_handlers=dict.fromkeys([HTTPException, ApiError, GenerationError], _on_error),
    )
    app.include_router(status.router(service, metrics))
    endpoints = [*ENDPOINTS, transcriptions.ENDPOINT]
    endpoints += lora.ENDPOINTS if service.options.enable_lora_routes else []
    schemas, components = msgspec.json.schema_components(
        [endpoint.body.schema_type() for endpoint in endpoints],
        ref_template="#/components/schemas/{name}",
    )
    for endpoint, schema in zip(endpoints, schemas, strict=True):
        _add_endpoint(app, service, endpoint, schema)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)

    from_environment = os.environ.get("OCTAVO_API_KEY") or os.environ.get("VLLM_API_KEY")
    if keys := options.api_key or ([from_environment] if from_environment else []):
        app.add_middleware(RequireKey, keys=keys)
    if origins := options.origins():  # Outside the key, since a browser's preflight carries none.
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    private = is_loopback(options.host) and not (keys or options.root_path)
    app.add_middleware(RequireOrigin, allowed=origins, private=private)
    return app


def _add_endpoint(app: FastAPI, service: Service, endpoint: Endpoint[Any], schema: Any) -> None:
    async def exchange() -> Response:
        return Exchange(service, endpoint)

    media_type = "multipart/form-data" if endpoint.form else "application/json"
    body = {"required": True, "content": {media_type: {"schema": schema}}}
    name = endpoint.answer.__name__
    app.post(endpoint.path, name=name, openapi_extra={"requestBody": body})(exchange)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        failure = ApiError(error.status_code, f"{error.detail}; /openapi.json lists the routes")
        return json_response(failure.body(), failure.status, error.headers)
    return error_response(error)
