"""A user's settings for one embedding, classification or score."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta

from octavo.core.sampling_params import RequestOutputKind
from octavo.core.validation import InvalidValue, Positive, Side, check_fields, refusing


@refusing(
    {
        "extra_kwargs": ({},),
        "late_chunking_params": (),
        "late_interaction_params": (),
        "output_kind": (RequestOutputKind.FINAL_ONLY.value,),
        "requires_token_ids": (False,),
        "returned_token_ids": (),
        "skip_reading_prefix_cache": (False,),
        "step_tag_id": (),
    }
)
@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to embed or classify a prompt, or score a pair. The names and meanings are vLLM's."""

    dimensions: Positive | None = None
    """Keep only this many leading dimensions, before normalising."""
    normalize: bool | None = None
    """Scale to length one. Default: as the model's files say."""
    use_activation: bool | None = None
    """False gives a classifier's logits. For an embedding, it is another name for `normalize`."""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    """Keep only this many tokens, special ones included; -1 for all that fit."""
    truncation_side: Side | None = None
    """The end that is cut. Default: as the model's files say, or else the right."""
    task: Literal["embed", "classify"] | None = None
    """If given, it must be what the model does."""

    def __post_init__(self) -> None:
        check_fields(self)
        if self.truncate_prompt_tokens == 0:
            raise InvalidValue(
                "truncate_prompt_tokens must be -1, or 1 or more", "truncate_prompt_tokens"
            )
        if {self.normalize, self.use_activation} == {True, False}:
            raise InvalidValue("normalize contradicts use_activation; drop one", "use_activation")

    def token_limit(self, max_length: int) -> int | None:
        """How many tokens truncation keeps, or None if too long an input is to be refused."""
        return max_length if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
