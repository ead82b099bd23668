"""Texts to embedding requests, and pooled states to embeddings."""

import numpy as np
from numpy.typing import NDArray

from octavo.core.messages import Request
from octavo.core.outputs import EmbeddingOutput, EmbeddingRequestOutput, RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue, checked
from octavo.frontend.readers.text import MAX_CHARACTERS_PER_TOKEN, fields_of
from octavo.frontend.requests import Prepared, RequestFactory
from octavo.models.pooling import Pooling

_ONE_OUTPUT = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)


class Embedder:
    """An embedding request generates no token, and its one output carries the pooled state."""

    def __init__(self, requests: RequestFactory, pooling: Pooling) -> None:
        self._requests = requests
        self._limits = requests.limits
        self._pooling = pooling

    def prepare(self, request_id: str, prompt: Prompt, params: PoolingParams) -> Prepared:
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
        fields = fields_of(prompt)
        text = checked("prompt", fields.get("prompt"), str | None)
        if (given := fields.get("prompt_token_ids")) is not None or text is None:
            tokens = checked("prompt_token_ids", given, list[int])
        else:
            tokens = self._encode(text, bool(fields.get("add_special_tokens", True)), keep)
        request = Request(
            id=request_id,
            prompt=self._checked(tokens[:keep]),
            max_tokens=0,
            cache_salt=checked("cache_salt", fields.get("cache_salt"), str | None),
            indivisible=limits.indivisible,
        )
        return Prepared(request, _ONE_OUTPUT, text, None)

    def vector(self, output: RequestOutput, params: PoolingParams) -> NDArray[np.float32]:
        if output.pooled is None:
            raise RuntimeError(f"request {output.request_id} was aborted")
        vector = np.frombuffer(output.pooled, np.float32)[: params.dimensions]
        if self._pooling.normalize if params.normalize is None else params.normalize:
            return vector / max(float(np.linalg.norm(vector.astype(np.float64))), 1e-12)
        return vector

    def output(self, output: RequestOutput, params: PoolingParams) -> EmbeddingRequestOutput:
        embedding = EmbeddingOutput(self.vector(output, params).tolist())
        return EmbeddingRequestOutput(
            output.request_id, embedding, output.prompt_token_ids, output.num_cached_tokens
        )

    def _encode(self, text: str, add_special_tokens: bool, keep: int | None) -> list[int]:
        # What lies beyond this would be cut off or refused, so it need not be tokenised.
        room = (self._limits.max_length + 1) * MAX_CHARACTERS_PER_TOKEN
        if keep is None and len(text) > room:
            raise self._too_long(f"{len(text)} characters")
        text = self._pooling.prefix + text[:room]
        tokenizer = self._requests.tokenizer
        text = text.lower() if self._pooling.lower_case else text
        tokens = tokenizer.encode(text, add_special_tokens)
        if keep is None or len(tokens) <= keep:
            return tokens
        # Pooling may depend on the special tokens at the end, so the cut goes before them.
        content = tokenizer.encode(text, add_special_tokens=False)
        added = len(tokens) - len(content)
        lead = next((i for i in range(added) if tokens[i : i + len(content)] == content), added)
        closing = tokens[lead + len(content) :]
        return tokens[: max(keep - len(closing), 0)] + closing

    def _checked(self, tokens: list[int]) -> list[int]:
        if not tokens:
            raise InvalidValue("the input is empty; it needs at least one token", "prompt")
        if len(tokens) > self._limits.max_length:
            raise self._too_long(f"{len(tokens)} tokens")
        if self._limits.peak_pages(len(tokens)) > self._limits.pages:
            raise InvalidValue(
                f"an input of {len(tokens)} tokens can never fit the KV cache; shorten it, or "
                f"raise kv_cache_memory_bytes",
                "prompt",
            )
        self._requests.reader.check_tokens("prompt", tokens)
        return tokens

    def _too_long(self, size: str) -> InvalidValue:
        return InvalidValue(
            f"the input has {size}, but max_model_len is {self._limits.max_length} tokens; "
            f"shorten it, or set truncate_prompt_tokens=-1",
            "prompt",
        )
