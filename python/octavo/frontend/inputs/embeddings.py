"""Texts to embedding requests, and pooled states to embeddings."""

import numpy as np
from numpy.typing import NDArray

from octavo.core.messages import Request
from octavo.core.outputs import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue, PromptTooLong, checked
from octavo.frontend.inputs.embedding_texts import EmbeddingTexts
from octavo.frontend.inputs.prompt_fields import fields_of, salt_of, token_types_of
from octavo.frontend.inputs.requests import PreparedRequest, RequestFactory
from octavo.models.info import ModelInfo

_ONE_OUTPUT = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)


class Embedder:
    """Makes embedding requests, and turns their outputs into vectors.

    Such a request generates no token, and its one output carries the pooled state.
    """

    def __init__(
        self, requests: RequestFactory, model: ModelInfo, texts: EmbeddingTexts | None
    ) -> None:
        assert model.pooling
        self._requests = requests
        self._limits = requests.limits
        self._pooling = model.pooling
        self._num_token_types = model.num_token_types
        self._texts = texts

    def prepare(self, request_id: str, prompt: Prompt, params: PoolingParams) -> PreparedRequest:
        """Tokenise and check a prompt. Raises `InvalidValue` if the engine could not run it."""
        limits = self._limits
        if not isinstance(params, PoolingParams):
            raise InvalidValue(f"expected PoolingParams, not {type(params).__name__}")
        if (params.dimensions or 0) > limits.embedding_size:
            raise InvalidValue(
                f"dimensions={params.dimensions} is more than the model's {limits.embedding_size}",
                "dimensions",
            )
        keep = limits.max_length if params.truncate_prompt_tokens == -1 else None
        keep = keep or params.truncate_prompt_tokens
        fields = fields_of(prompt, token_types=self._num_token_types > 0)
        token_types = token_types_of(fields, self._num_token_types)
        text = checked("prompt", fields.get("prompt"), str | None)
        if (given := fields.get("prompt_token_ids")) is not None or text is None:
            tokens = checked("prompt_token_ids", given, list[int])
        elif self._texts is None:
            raise InvalidValue(
                "a text needs a tokenizer; drop skip_tokenizer_init, or use token ids"
            )
        else:
            tokens = self._texts.encode(text, bool(fields.get("add_special_tokens", True)), keep)
        request = Request(
            id=request_id,
            prompt=self._checked(tokens[:keep]),
            token_types=token_types and token_types[:keep],
            max_tokens=0,
            cache_salt=salt_of(fields),
            no_chunking=limits.no_chunking,
        )
        return PreparedRequest(request, _ONE_OUTPUT, text, None)

    def vector(self, output: RequestOutput, params: PoolingParams) -> NDArray[np.float32]:
        """A request's pooled state, shortened and normalised as `params` or the model asks."""
        if output.pooled is None:
            raise RuntimeError(f"request {output.request_id} was aborted")
        vector, own = np.frombuffer(output.pooled, np.float32), self._pooling
        if params.dimensions is None and params.normalize is None:
            # sentence-transformers does not normalise again after its own truncation.
            return (_unit(vector) if own.normalize else vector)[: own.dimensions]
        vector = vector[: params.dimensions or own.dimensions]
        normalize = own.normalize if params.normalize is None else params.normalize
        return _unit(vector) if normalize else vector

    def output(self, output: RequestOutput, params: PoolingParams) -> EmbeddingRequestOutput:
        embedding = EmbeddingOutput(self.vector(output, params).tolist())
        return EmbeddingRequestOutput(
            output.request_id, embedding, output.prompt_token_ids, output.num_cached_tokens
        )

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidValue("the input is empty; it needs at least one token", "prompt")
        if len(tokens) > self._limits.max_length:
            raise PromptTooLong(
                self._limits.max_length,
                f"the input has {len(tokens)} tokens, and max_model_len is "
                f"{self._limits.max_length}; shorten it, or set truncate_prompt_tokens=-1",
                length=len(tokens),
            )
        if self._limits.peak_pages(len(tokens)) > self._limits.pages:
            raise PromptTooLong(
                self._limits.pages * self._limits.page_size,
                f"an input of {len(tokens)} tokens can never fit the KV cache; shorten it, or "
                f"raise kv_cache_memory_bytes",
                length=len(tokens),
            )
        self._requests.processor.check_tokens("prompt", tokens)
        return tokens


def _unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / max(float(np.linalg.norm(vector.astype(np.float64))), 1e-12)
