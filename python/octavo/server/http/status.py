"""The routes that belong to no API: the probes, /version and /metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

import octavo
from octavo.server.bodies import Json
from octavo.server.errors import ApiError
from octavo.server.metrics import Metrics
from octavo.server.service import Service


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Response:
        await service.llm.check_health()
        return Response()

    @routes.get("/ready")
    async def ready() -> Response:
        await service.llm.check_health()
        if service.llm.streams.stats.recovering:
            message = "an engine is restarting; requests wait for it"
            raise ApiError(503, message, code="engine_restarting")
        return Response()

    @routes.get("/version")
    async def version() -> Json:
        return {"version": octavo.__version__}

    return routes


def metrics_router(metrics: Metrics) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def prometheus() -> Response:
        return Response(metrics.page(), media_type=CONTENT_TYPE_LATEST)

    return routes
