"""/v1/load_lora_adapter and /v1/unload_lora_adapter, which exist only if they are enabled."""

import reprlib
from typing import Annotated, Any

from msgspec import Meta

from octavo.core.validation import InvalidValue
from octavo.server.bodies import Body, Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.errors import ApiError


class UnloadBody(Body, kw_only=True):
    """The name of an adapter to stop serving."""

    lora_name: Annotated[str, Meta(min_length=1, max_length=1024)]


class LoadBody(UnloadBody, kw_only=True):
    """An adapter to serve, and the model name that will choose it."""

    lora_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    load_inplace: bool = False


async def load_adapter(context: RequestContext, body: LoadBody) -> Json:
    service = context.service
    if body.load_inplace:
        service.llm.adapters.reload(body.lora_path)
    try:
        adapter = await service.large_pool.run(service.llm.adapters.find, body.lora_path)
    except InvalidValue as error:
        raise InvalidValue(str(error), "lora_path") from None
    service.add_adapter(body.lora_name, adapter, replace=body.load_inplace)
    return {"lora_name": body.lora_name, "status": "loaded"}


async def unload_adapter(context: RequestContext, body: UnloadBody) -> Json:
    """Stop serving an adapter. Requests that have begun keep it."""
    if context.service.adapters.pop(body.lora_name, None) is None:
        message = f"no adapter is named {reprlib.repr(body.lora_name)}; /v1/models lists them"
        raise ApiError(404, message, "lora_name", "model_not_found")
    return {"lora_name": body.lora_name, "status": "unloaded"}


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint("/v1/load_lora_adapter", LoadBody, load_adapter),
    Endpoint("/v1/unload_lora_adapter", UnloadBody, unload_adapter),
]
