"""Anthropic's API, as the HTTP layer sees it."""

from fastapi import APIRouter

from octavo.server.anthropic.errors import error_body
from octavo.server.anthropic.routes import ENDPOINTS
from octavo.server.http.apis import BEARER, X_API_KEY, Api
from octavo.server.service import Service


def anthropic_api(service: Service) -> Api:
    return Api(
        endpoints=ENDPOINTS,
        router=APIRouter(),
        key_headers=[X_API_KEY, BEARER],
        error_body=error_body,
    )
