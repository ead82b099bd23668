"""Anthropic's API, as the HTTP layer sees it."""

from fastapi import APIRouter

from octavo.server.anthropic.errors import error_body
from octavo.server.anthropic.routes import ENDPOINTS
from octavo.server.http.apis import BEARER, Api, KeyHeader
from octavo.server.service import Service


def anthropic_api(service: Service) -> Api:
    return Api(
        endpoints=ENDPOINTS,
        router=APIRouter(),
        key_headers=[KeyHeader("x-api-key"), BEARER],
        error_body=error_body,
    )
