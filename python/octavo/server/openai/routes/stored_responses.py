"""The routes that read and delete a stored response."""

from fastapi import APIRouter, Request, Response

from octavo.server.bodies import Json
from octavo.server.errors import ApiError
from octavo.server.openai.responses.store import ResponseStore


def router(store: ResponseStore) -> APIRouter:
    routes = APIRouter()

    @routes.get("/v1/responses/{response_id}")
    async def get_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise ApiError(400, "a stored response cannot be streamed; drop stream", "stream")
        stored = store.get(request.scope.get("auth", 0), response_id)
        return Response(stored.response, media_type="application/json")

    @routes.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        store.delete(request.scope.get("auth", 0), response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return routes
