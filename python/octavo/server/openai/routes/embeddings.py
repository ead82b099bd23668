"""/v1/embeddings, and /pooling, which takes a classifier too."""

import base64
from typing import Any, Literal

import numpy as np

from octavo.core.outputs import RequestOutput
from octavo.frontend.inputs.pooling import PoolingTask
from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint
from octavo.server.openai.routes.pooling import InputBody, envelope, pool_inputs


class EmbeddingBody(InputBody, kw_only=True):
    """One or more texts to embed."""

    dimensions: int | None = None
    normalize: bool | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


class PoolBody(EmbeddingBody, kw_only=True):
    """One or more texts to embed or to classify, whichever the model does."""

    task: str | None = None


async def embed(context: RequestContext, body: EmbeddingBody) -> Json:
    embedder = context.service.llm.embedder
    return await _vectors(context, body, embedder, "embd", kind="embedding", key="embedding")


async def pooling(context: RequestContext, body: PoolBody) -> Json:
    task = context.service.llm.pooling_task
    task.check_name(body.task, "task")
    return await _vectors(context, body, task, "pool", kind="pooling", key="data")


async def _vectors(
    context: RequestContext,
    body: EmbeddingBody,
    task: PoolingTask,
    id_prefix: str,
    kind: str,
    key: str,
) -> Json:
    params = body.params(dimensions=body.dimensions, normalize=body.normalize)
    dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness)

    def encoded(output: RequestOutput) -> Any:
        vector = task.vector(output, params)
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype(dtype).tobytes()).decode()
        return vector.tolist()

    def data() -> list[Json]:
        return [
            {"object": kind, "index": index, key: encoded(output)}
            for index, output in enumerate(outputs)
        ]

    outputs = await pool_inputs(context, body, task, params)
    return envelope(context, body, id_prefix, outputs) | {"data": await context.offload(data)}


ENDPOINTS: list[Endpoint[Any]] = [
    Endpoint("/v1/embeddings", EmbeddingBody, embed),
    Endpoint("/pooling", PoolBody, pooling),
]
