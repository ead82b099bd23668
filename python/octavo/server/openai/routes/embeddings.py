"""/v1/embeddings."""

import base64
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Literal

from octavo.core.outputs import RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.server.bodies import Body, Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.openai.routes.completions import listed_prompts


class EmbeddingBody(Body, kw_only=True):
    """One or more texts to embed."""

    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "messages": (),
        "priority": (0,),
        "truncation_side": ("right",),
        "use_activation": (),
    }


async def embed(context: RequestContext, body: EmbeddingBody) -> Json:
    service = context.service
    params = PoolingParams(
        dimensions=body.dimensions,
        normalize=body.normalize,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
    limit = service.options.max_prompts
    prompts = await context.offload(
        listed_prompts, "input", body.input, body.add_special_tokens, limit
    )
    context.reserve(len(prompts))
    batch = await context.pool.collect(_prepare(context, body, prompts, params))
    outputs = await service.llm.streams.finish(batch, context.arrival)
    tokens = sum(len(each.request.prompt) for each in batch)
    return {
        "id": f"embd-{context.id}",
        "object": "list",
        "model": body.model or service.names[0],
        "data": await context.offload(_data, context, body, outputs, params),
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _prepare(
    context: RequestContext, body: EmbeddingBody, prompts: list[Prompt], params: PoolingParams
) -> Iterator[PreparedRequest]:
    tokens, limit = 0, context.service.options.max_request_tokens
    for prompt in context.salted(prompts, body.cache_salt):
        try:
            prepared = context.service.llm.prepare_embedding(prompt, params, context.adapter)
        except InvalidValue as error:
            error.field = "input" if error.field == "prompt" else error.field
            raise
        if (tokens := tokens + len(prepared.request.prompt)) > limit:
            raise InvalidValue(
                f"input has over {limit} tokens (max_request_tokens); split it", "input"
            )
        yield prepared


def _data(
    context: RequestContext,
    body: EmbeddingBody,
    outputs: list[RequestOutput],
    params: PoolingParams,
) -> list[Json]:
    def encoded(output: RequestOutput) -> Any:
        vector = context.service.llm.embedder.vector(output, params)
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

    return [
        {"object": "embedding", "index": index, "embedding": encoded(output)}
        for index, output in enumerate(outputs)
    ]


ENDPOINT = Endpoint("/v1/embeddings", EmbeddingBody, embed)
