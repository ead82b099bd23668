"""Pooled states as embeddings."""

import numpy as np
from numpy.typing import NDArray

from octavo.core.outputs import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.pooling import PoolingTask


class Embedder(PoolingTask):
    """Makes embedding requests, and turns their outputs into vectors."""

    name = "embed"

    def check_params(self, params: PoolingParams) -> None:
        super().check_params(params)
        if (params.dimensions or 0) > (size := self._limits.embedding_size):
            raise InvalidValue(
                f"dimensions={params.dimensions} is more than the model's {size}", "dimensions"
            )

    def vector(self, output: RequestOutput, params: PoolingParams) -> NDArray[np.float32]:
        """A request's pooled state, shortened and normalised as `params` or the model asks."""
        vector, own = self._pooled(output), self.pooling
        asked = params.use_activation if params.normalize is None else params.normalize
        if params.dimensions is None and asked is None:
            # sentence-transformers does not normalise again after its own truncation.
            return (unit(vector) if own.normalize else vector)[: own.dimensions]
        vector = vector[: params.dimensions or own.dimensions]
        return unit(vector) if (own.normalize if asked is None else asked) else vector

    def output(self, output: RequestOutput, params: PoolingParams) -> EmbeddingRequestOutput:
        embedding = EmbeddingOutput(self.vector(output, params).tolist())
        return EmbeddingRequestOutput(
            output.request_id, embedding, output.prompt_token_ids, output.num_cached_tokens
        )


def unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / max(float(np.linalg.norm(vector.astype(np.float64))), 1e-12)
