"""/v1/models, with the fields that OpenAI's and Anthropic's clients each expect."""

from datetime import datetime, timezone

from fastapi import APIRouter

from octavo.server.bodies import Json
from octavo.server.errors import ApiError
from octavo.server.service import Service


def router(service: Service) -> APIRouter:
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
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(service.started, timezone.utc).isoformat(),
            "lifecycle": "active",
        }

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
