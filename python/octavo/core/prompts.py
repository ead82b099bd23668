"""The forms that a prompt may take."""

from typing import Any, TypedDict


class _Extras(TypedDict, total=False):
    cache_salt: str
    """Only requests with the same salt share cached pages."""
    multi_modal_data: dict[str, Any]
    """An "image" or a list of them, or an "audio" recording."""


class _TextExtras(_Extras, total=False):
    add_special_tokens: bool
    """True unless given. A rendered chat has its special tokens already."""


class TextPrompt(_TextExtras):
    """A prompt as text, which the model's tokenizer encodes."""

    prompt: str


class _TokensExtras(_Extras, total=False):
    token_type_ids: list[int]
    """For a pair of sentences given to a model like BERT, which one each token belongs to."""


class TokensPrompt(_TokensExtras):
    """A prompt as token ids, which are used as they are."""

    prompt_token_ids: list[int]


class _PairExtras(TypedDict, total=False):
    decoder_prompt: str | TextPrompt | TokensPrompt | None
    cache_salt: str


class ExplicitEncoderDecoderPrompt(_PairExtras):
    """Separate prompts for the encoder and the decoder of a model like BART or Whisper."""

    encoder_prompt: str | TextPrompt | TokensPrompt


Prompt = str | TextPrompt | TokensPrompt | ExplicitEncoderDecoderPrompt
PromptType = Prompt
