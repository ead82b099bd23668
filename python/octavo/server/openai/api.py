"""OpenAI's API, as the HTTP layer sees it."""

from fastapi import APIRouter

from octavo.server.http.apis import BEARER, X_API_KEY, Api
from octavo.server.openai.errors import error_body
from octavo.server.openai.responses.store import ResponseStore
from octavo.server.openai.routes import (
    ENDPOINTS,
    lora,
    models,
    responses,
    stored_responses,
    transcriptions,
)
from octavo.server.service import Service


def openai_api(service: Service) -> Api:
    optional = lora.ENDPOINTS if service.options.enable_lora_routes else []
    store = ResponseStore(service.options.max_stored_bytes)
    routers = models.router(service), stored_responses.router(store)
    return Api(
        endpoints=[*ENDPOINTS, responses.endpoint(store), *transcriptions.ENDPOINTS, *optional],
        router=APIRouter(routes=[route for router in routers for route in router.routes]),
        key_headers=[BEARER, X_API_KEY],  # Anthropic's clients call /v1/models too.
        error_body=error_body,
    )
