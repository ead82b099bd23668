"""The forms that a prompt may take."""

from typing import TypedDict


class _Extras(TypedDict, total=False):
    cache_salt: str
    """Only requests with the same salt share cached pages."""


class _TextExtras(_Extras, total=False):
    add_special_tokens: bool
    """True unless given. A rendered chat has its special tokens already."""


class TextPrompt(_TextExtras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]


Prompt = str | TextPrompt | TokensPrompt
