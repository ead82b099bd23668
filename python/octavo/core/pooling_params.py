"""A user's settings for one embedding."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from octavo.core.validation import InvalidValue, Positive, check_fields


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to embed a prompt. The names and meanings are vLLM's."""

    dimensions: Positive | None = None
    """Keep only this many leading dimensions, before normalising."""
    normalize: bool | None = None
    """Scale to length one. Default: as the model's files say."""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    """Keep only this many leading tokens, special ones included; -1 for all that fit."""

    def __post_init__(self) -> None:
        check_fields(self)
        if self.truncate_prompt_tokens == 0:
            raise InvalidValue(
                "truncate_prompt_tokens must be -1, or 1 or more", "truncate_prompt_tokens"
            )
