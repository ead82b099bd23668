"""/v1/embeddings."""

import base64
from typing import Any, Literal

import numpy as np

from octavo.core.outputs import RequestOutput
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


async def embed(context: RequestContext, body: EmbeddingBody) -> Json:
    embedder = context.service.llm.embedder
    params = body.params(dimensions=body.dimensions, normalize=body.normalize)
    dtype = np.dtype(body.embed_dtype).newbyteorder(body.endianness)

    def encoded(output: RequestOutput) -> Any:
        vector = embedder.vector(output, params)
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype(dtype).tobytes()).decode()
        return vector.tolist()

    def data() -> list[Json]:
        return [
            {"object": "embedding", "index": index, "embedding": encoded(output)}
            for index, output in enumerate(outputs)
        ]

    outputs = await pool_inputs(context, body, embedder, params)
    return envelope(context, body, "embd", outputs) | {"data": await context.offload(data)}


ENDPOINT = Endpoint("/v1/embeddings", EmbeddingBody, embed)
