"""Requests that generate no token, and whose one output carries the prompt's pooled state."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from octavo.core.messages import Request
from octavo.core.outputs import RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue, PromptTooLong, Side, checked
from octavo.frontend.inputs.embedding_texts import EmbeddingTexts
from octavo.frontend.inputs.prompt_fields import fields_of, salt_of, token_types_of
from octavo.frontend.inputs.requests import PreparedRequest, RequestFactory
from octavo.frontend.tokenization.long_texts import cut
from octavo.models.info import ModelInfo

_ONE_OUTPUT = SamplingParams(detokenize=False, output_kind=RequestOutputKind.FINAL_ONLY)


class PoolingTask(ABC):
    """Makes the requests of a model that pools. A subclass says what their outputs mean."""

    name: ClassVar[str]
    """As in `PoolingParams.task`."""

    def __init__(
        self, requests: RequestFactory, model: ModelInfo, texts: EmbeddingTexts | None
    ) -> None:
        assert model.pooling
        self.pooling = model.pooling
        self._requests = requests
        self._limits = requests.limits
        self._num_token_types = model.num_token_types
        self._texts = texts

    def check_params(self, params: PoolingParams) -> None:
        if not isinstance(params, PoolingParams):
            raise InvalidValue(f"expected PoolingParams, not {type(params).__name__}")
        self.check_name(params.task, "task")

    def check_name(self, asked: str | None, field: str) -> None:
        if asked not in (None, self.name):
            raise InvalidValue(f"this model's task is {self.name!r}; leave {field} out", field)

    @abstractmethod
    def vector(self, output: RequestOutput, params: PoolingParams) -> NDArray[np.floating]:
        """The numbers that a request's pooled state stands for."""

    def prepare(self, request_id: str, prompt: Prompt, params: PoolingParams) -> PreparedRequest:
        """Tokenise and check a prompt. Raises `InvalidValue` if the engine could not run it."""
        self.check_params(params)
        keep = params.token_limit(self._limits.max_length)
        fields = fields_of(prompt, token_types=self._num_token_types > 0)
        token_types = token_types_of(fields, self._num_token_types)
        text = checked("prompt", fields.get("prompt"), str | None)
        if (given := fields.get("prompt_token_ids")) is not None or text is None:
            tokens = checked("prompt_token_ids", given, list[int])
            if keep:
                side: Side = params.truncation_side or "right"
                tokens = cut(tokens, keep, side)
                token_types = token_types and cut(token_types, keep, side)
        elif self._texts is None:
            raise InvalidValue(
                "a text needs a tokenizer; drop skip_tokenizer_init, or use token ids"
            )
        else:
            special = bool(fields.get("add_special_tokens", True))
            tokens = self._texts.encode(text, special, keep, params.truncation_side)
        request = Request(
            id=request_id,
            prompt=self._checked(tokens),
            token_types=token_types,
            max_tokens=0,
            cache_salt=salt_of(fields),
            no_chunking=self._limits.no_chunking,
        )
        return PreparedRequest(request, _ONE_OUTPUT, text, None)

    @staticmethod
    def _pooled(output: RequestOutput) -> NDArray[np.float32]:
        if output.pooled is None:
            raise RuntimeError(f"request {output.request_id} was aborted")
        return np.frombuffer(output.pooled, np.float32)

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
