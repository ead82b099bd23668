"""OpenAI's API, as the HTTP layer sees it."""

from octavo.server.http.apis import BEARER, Api
from octavo.server.openai.errors import error_body
from octavo.server.openai.routes import ENDPOINTS, lora, models, transcriptions
from octavo.server.service import Service


def openai_api(service: Service) -> Api:
    optional = lora.ENDPOINTS if service.options.enable_lora_routes else []
    return Api(
        endpoints=[*ENDPOINTS, transcriptions.ENDPOINT, *optional],
        router=models.router(service),
        key_headers=[BEARER],
        error_body=error_body,
    )
