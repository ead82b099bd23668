"""The `speculative_config` option."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from octavo.core.validation import Positive

_TokenCount = Annotated[int, Meta(ge=1, le=64)]

_METHODS = "ngram", "draft_model", "mtp", "eagle3"


class Speculation(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The settings of speculative decoding: by n-gram look-up, with a draft model or a head."""

    method: str | None = None
    """One of `_METHODS`, or one of vLLM's older names for mtp. By default `model` tells."""
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    num_speculative_tokens: _TokenCount = 5
    prompt_lookup_min: _TokenCount | None = None
    prompt_lookup_max: _TokenCount | None = None
    disable_by_batch_size: Positive | None = None
    draft_tensor_parallel_size: Literal[1] | None = None
    """A draft model or an EAGLE-3 head is whole on every rank, so this can only confirm that."""

    def __post_init__(self) -> None:
        if self.kind not in (None, *_METHODS):
            raise ValueError(f"method {self.method!r} is not one of {', '.join(_METHODS)}")
        if self.kind != "mtp" and (self.kind == "ngram") == (self.model is not None):
            raise ValueError('give either "method": "ngram" or "mtp", or a draft "model"')
        foreign = ["prompt_lookup_min", "prompt_lookup_max"] if self.kind != "ngram" else []
        foreign += ["revision", "quantization"] if self.model is None else []
        foreign += ["draft_tensor_parallel_size"] if self.kind in ("ngram", "mtp") else []
        for name in foreign:
            if getattr(self, name) is not None:
                raise ValueError(f"{name} belongs to another method; leave it out")
        if not self.ngram_sizes:
            raise ValueError("prompt_lookup_min must not be more than prompt_lookup_max")

    @property
    def kind(self) -> str | None:
        """The method under its present name. vLLM once had a name for each family's mtp."""
        return "mtp" if self.method and self.method.endswith("_mtp") else self.method

    @property
    def ngram_sizes(self) -> range:
        """The sizes of n-gram to look up, longest first."""
        most = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 5)
        return range(most, (self.prompt_lookup_min or min(most, 2)) - 1, -1)
