"""The routes that only read: /health, /version, /metrics and /v1/models."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import octavo
from octavo.server.bodies import Json
from octavo.server.errors import ApiError
from octavo.server.metrics import Metrics
from octavo.server.service import Service


def router(service: Service, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    def card(name: str) -> Json:
        adapter = service.adapters.get(name)
        return {
            "id": name,
            "object": "model",
            "created": service.started,
            "owned_by": "octavo",
            "root": adapter.path if adapter else service.model,
            "parent": service.names[0] if adapter else None,
            "max_model_len": service.llm.requests.limits.max_length,
        }

    @routes.get("/health")
    async def health() -> Response:
        await service.llm.check_health()
        return Response()

    @routes.get("/version")
    async def version() -> Json:
        return {"version": octavo.__version__}

    @routes.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/v1/models")
    async def models() -> Json:
        return {
            "object": "list",
            "data": [card(name) for name in (*service.names, *service.adapters)],
        }

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        if name not in (*service.names, *service.adapters):
            raise ApiError(404, "no such model; /v1/models lists them", "model", "model_not_found")
        return card(name)

    return routes
