"""The routes that belong to no API: /health, /version and /metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import octavo
from octavo.server.bodies import Json
from octavo.server.metrics import Metrics
from octavo.server.service import Service


def router(service: Service, metrics: Metrics) -> APIRouter:
    routes = APIRouter()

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

    return routes
