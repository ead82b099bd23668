"""The `speculative_config` option."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from octavo.core.validation import Positive

_TokenCount = Annotated[int, Meta(ge=1, le=64)]


class Speculation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of speculative decoding, by n-gram look-up or with a draft model."""

    method: Literal["ngram", "draft_model"] | None = None
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: _TokenCount = 5
    prompt_lookup_min: _TokenCount | None = None
    prompt_lookup_max: _TokenCount | None = None
    disable_by_batch_size: Positive | None = None

    def __post_init__(self) -> None:
        if (self.method == "ngram") == (self.model is not None):
            raise ValueError('give either "method": "ngram" or a draft "model"')
        others = ("revision", "quantization")
        for name in ("prompt_lookup_min", "prompt_lookup_max") if self.model else others:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} belongs to the other method; leave it out")
        if not self.ngram_sizes:
            raise ValueError("prompt_lookup_min must not be more than prompt_lookup_max")

    @property
    def ngram_sizes(self) -> range:
        """The sizes of n-gram to look up, longest first."""
        most = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 5)
        return range(most, (self.prompt_lookup_min or min(most, 2)) - 1, -1)
