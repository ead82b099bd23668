"""The prompts of encoder-decoder models."""

from collections.abc import Mapping

import numpy as np

from octavo.core.messages import EncoderInput
from octavo.core.options import EngineOptions
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue, PromptTooLong, Side, checked
from octavo.frontend.generation_config import eos_tokens, read_generation_config
from octavo.frontend.inputs.processors.text import InputProcessor, ProcessedPrompt
from octavo.frontend.inputs.prompt_fields import Fields, digest_of, fields_of
from octavo.frontend.tokenization import long_texts
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.info import ModelInfo
from octavo.weights.repository import LoadError, Repository


class EncoderDecoderProcessor(InputProcessor):
    """The base for encoder-decoder models: it splits a prompt, and makes the decoder's part."""

    def __init__(
        self, model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(model, options, tokenizer)
        repository = Repository(options.model)
        self._max_source_length = model.max_source_length
        self._settings = read_generation_config(repository)
        if not isinstance(start := self._settings.get("decoder_start_token_id"), int):
            raise LoadError(f"{repository} has no decoder_start_token_id; add it to config.json")
        self._start = start
        self.start_tokens = (start,)

    def _split(self, prompt: Prompt) -> tuple[Fields, Fields | None]:
        """The encoder's fields, and the decoder's if the prompt gives them separately."""
        if not (isinstance(prompt, Mapping) and "encoder_prompt" in prompt):
            return fields_of(prompt, self.modality), None
        given: Fields = prompt
        if unknown := given.keys() - {"encoder_prompt", "decoder_prompt", "cache_salt"}:
            raise InvalidValue(
                f"{min(unknown)} cannot stand beside encoder_prompt; move it inside", "prompt"
            )
        first = fields_of(given["encoder_prompt"], self.modality)
        second = None if given.get("decoder_prompt") is None else fields_of(given["decoder_prompt"])
        salts = (each.get("cache_salt") for each in (given, first, second or {}))
        return {**first, "cache_salt": next((s for s in salts if s is not None), None)}, second

    def _process_decoder(self, fields: Fields | None) -> ProcessedPrompt:
        content = self._tokenize(fields or {"prompt_token_ids": []}, self._max_length, False)
        self.check_tokens("prompt", content.tokens)
        return content._replace(tokens=[*self._start_tokens_for(content.tokens), *content.tokens])

    def _start_tokens_for(self, tokens: list[int]) -> list[int]:
        """The start tokens to put before a decoder's prompt: none if it has its own."""
        return [] if tokens[:1] == [self._start] else list(self.start_tokens)


class TextToTextProcessor(EncoderDecoderProcessor):
    """The processor for models like BART, where a plain prompt goes to the encoder."""

    def __init__(
        self, model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        super().__init__(model, options, tokenizer)
        self._ends = eos_tokens(Repository(options.model), tokenizer)
        if (forced := self._settings.get("forced_bos_token_id")) is not None:
            self.start_tokens += (checked("forced_bos_token_id", forced, int),)

    def process(
        self, prompt: Prompt, keep: int | None = None, side: Side | None = None
    ) -> ProcessedPrompt:
        first, second = self._split(prompt)
        limit, side = self._max_source_length, side or "right"
        encoder = self._tokenize(first, limit if keep is None else side)
        tokens = self._source_tokens(encoder.tokens, limit if keep == -1 else keep, side)
        if not tokens:
            raise InvalidValue("the prompt is empty; the encoder needs a token", "prompt")
        if len(tokens) > limit:
            raise PromptTooLong(
                limit,
                f"the prompt has {len(tokens)} tokens for the encoder; shorten it, or set "
                f"truncate_prompt_tokens=-1",
                length=len(tokens),
            )
        self.check_tokens("prompt", tokens)
        data = np.array(tokens, np.int32).tobytes()
        return self._process_decoder(second)._replace(
            cache_salt=encoder.cache_salt,
            source=EncoderInput(digest_of(data), len(tokens), data),
            source_tokens=tokens,
            source_text=encoder.text,
        )

    def _encode_to_truncate(self, text: str, special: bool, side: Side) -> list[int]:
        return long_texts.kept_tokens(self.tokenizer, text, special, self._max_source_length, side)

    def _source_tokens(self, tokens: list[int], keep: int | None, side: Side) -> list[int]:
        """Truncate as in training, where a text never lacks its start token or its end token."""
        if keep is None or len(tokens) <= keep:
            return tokens
        if side == "left":
            opening = tokens[:1] if tokens[0] == self._settings.get("bos_token_id") else []
            return opening + long_texts.cut(tokens, keep - len(opening), side)
        closing = tokens[-1:] if tokens[-1] in self._ends else []
        return tokens[: keep - len(closing)] + closing
