"""The processor for prompts of text or token ids, which the other processors build on."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from octavo.core.messages import EncoderInput, MultiModalItem
from octavo.core.options import EngineOptions
from octavo.core.prompts import Prompt
from octavo.core.validation import InvalidValue, PromptTooLong, Side, checked
from octavo.frontend.inputs.prompt_fields import Fields, attached, fields_of, salt_of
from octavo.frontend.tokenization import long_texts
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.info import ModelInfo

# No tokenizer packs more into a token, so a longer text is refused without tokenising it.
MAX_CHARACTERS_PER_TOKEN = 256


class ProcessedPrompt(NamedTuple):
    """A prompt's tokens and media. With an encoder input, `tokens` and `text` are the decoder's."""

    tokens: list[int]
    text: str | None
    cache_salt: str | None
    media: tuple[MultiModalItem, ...] = ()
    source: EncoderInput | None = None
    source_tokens: list[int] | None = None
    source_text: str | None = None


class InputProcessor:
    """Checks, tokenises and truncates prompts. Subclasses add images or an encoder's input."""

    modality: str | None = None
    """The key of `multi_modal_data` that the model takes, if any."""
    placeholder: int | None = None
    """The token that stands for an image."""
    start_tokens: tuple[int, ...] = ()
    """The tokens that the decoder of an encoder-decoder starts with."""

    def __init__(
        self, model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = model.vocab_size
        self._max_length = model.max_length

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidValue("this needs a tokenizer; drop skip_tokenizer_init, or use token ids")
        return self._tokenizer

    def process(
        self, prompt: Prompt, keep: int | None = None, side: Side | None = None
    ) -> ProcessedPrompt:
        """A prompt's tokens and media. Truncation keeps `keep` tokens, and cuts from `side`."""
        side = side or "left"
        fields = fields_of(prompt, self.modality)
        content = self._tokenize(fields, self._max_length if keep is None else side)
        if keep and content.text and len(content.text) > long_texts.PIECE:
            places = sum(token == self.placeholder for token in content.tokens)
            if places < len(attached(fields, "image")):  # The rest were not even tokenised.
                raise _cuts_an_image(keep)
        return self._truncated(self._with_media(content, fields), keep, side)

    async def download(self, prompt: Prompt) -> Prompt:
        """The prompt with its URLs fetched, so that no thread has to wait for the network."""
        return prompt

    def check_tokens(self, name: str, tokens: Collection[int]) -> None:
        """Refuse ids outside the vocabulary. `name` is the field to blame."""
        size = self._vocab_size
        for token in (min(tokens), max(tokens)) if tokens else ():
            if not 0 <= token < size:
                raise InvalidValue(
                    f"{name} has token id {token}; this model's ids run from 0 to {size - 1}", name
                )

    def _tokenize(self, fields: Fields, limit: int | Side, special: bool = True) -> ProcessedPrompt:
        """Tokenise a prompt. `limit` is the most tokens that fit, or the side that will be cut."""
        special = bool(fields.get("add_special_tokens", special))
        text = checked("prompt", fields.get("prompt"), str | None)
        if (given := fields.get("prompt_token_ids")) is not None or text is None:
            tokens = checked("prompt_token_ids", given, list[int])
        elif isinstance(limit, str):
            tokens = self._encode_to_truncate(text, special, limit)
        else:
            tokens = encode_within(self.tokenizer, text, special, limit)
        return ProcessedPrompt(tokens, text, salt_of(fields))

    def _encode_to_truncate(self, text: str, special: bool, side: Side) -> list[int]:
        """The tokens of at least the part of a text that truncation may keep."""
        return long_texts.kept_tokens(self.tokenizer, text, special, self._max_length, side)

    def _with_media(self, content: ProcessedPrompt, fields: Fields) -> ProcessedPrompt:
        return content

    def _truncated(self, content: ProcessedPrompt, keep: int | None, side: Side) -> ProcessedPrompt:
        keep = max(self._max_length - 1, 1) if keep == -1 else keep
        if keep and len(content.tokens) > keep:
            start = len(content.tokens) - keep if side == "left" else 0
            media = tuple(
                replace(m, positions=[p - start for p in m.positions]) for m in content.media
            )
            if media and not 0 <= media[0].positions[0] <= media[-1].positions[-1] < keep:
                raise _cuts_an_image(keep)
            content = content._replace(tokens=content.tokens[start : start + keep], media=media)
        if not content.tokens:
            raise InvalidValue("the prompt is empty; it needs at least one token", "prompt")
        self.check_tokens("prompt", content.tokens)
        return content


def encode_within(tokenizer: Tokenizer, text: str, special: bool, limit: int) -> list[int]:
    """A text's tokens. A long text is refused as soon as it is known to have over `limit`."""
    if len(text) <= min(long_texts.PIECE, limit * MAX_CHARACTERS_PER_TOKEN):
        return tokenizer.encode(text, special)
    if len(text) <= limit * MAX_CHARACTERS_PER_TOKEN:
        try:
            tokens = long_texts.first_tokens(tokenizer, text, special, limit)
        except long_texts.Unbroken as error:
            raise PromptTooLong(limit, str(error)) from None
        if len(tokens) <= limit:
            return tokens
    raise PromptTooLong(
        limit,
        f"the prompt's {len(text)} characters come to more; shorten it, or set "
        f"truncate_prompt_tokens",
    )


def _cuts_an_image(keep: int | None) -> InvalidValue:
    return InvalidValue(
        f"keeping {keep} tokens would cut into an image; keep more, or send less",
        "truncate_prompt_tokens",
    )
