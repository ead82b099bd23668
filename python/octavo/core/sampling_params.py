"""A user's settings for generating from one prompt."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from octavo.core.rules import Rules
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import (
    Count,
    InvalidValue,
    Positive,
    Seed,
    Side,
    Unsupported,
    check_fields,
    refusing,
)

_LARGE = 1e30  # Refuses infinities, and numbers that float32 would turn into one.

_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Words = Annotated[list[Annotated[str, Meta(min_length=1, max_length=1024)]], Meta(max_length=1024)]

UNSUPPORTED: Unsupported = {
    "extra_args": ({},),
    "flat_logprobs": (False,),
    "logprob_token_ids": ([],),
    "output_text_buffer_length": (0,),
    "prompt_logprob_start": (0,),
    "prompt_logprob_token_ids": (),
    "repetition_detection": (),
    "routed_experts_prompt_start": (0,),
    "skip_clone": (False, True),  # It only permits saving a copy.
    "skip_reading_prefix_cache": (False,),
    "thinking_token_budget": (),
    "trace_decode_token_ids": (),
    "watermarking": (False,),
}
"""The other fields of vLLM's `SamplingParams`."""

MAX_BEAMS = 256
# Beams are ranked by the model's own logprobs. These are the values that leave those alone.
_NOT_WITH_BEAMS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["top_p", "repetition_penalty"], (1,)),
    **dict.fromkeys(["min_p", "presence_penalty", "frequency_penalty"], (0,)),
    **dict.fromkeys(["stop", "bad_words", "logits_processors"], ([],)),
    **dict.fromkeys(["allowed_token_ids", "structured_outputs", "prompt_logprobs"], ()),
    "logit_bias": ({},),
    "temperature": (0, 1),
    "top_k": (0, -1),
}


def against_beams(keywords: Mapping[str, Any]) -> str | None:
    """The first of some keywords of `SamplingParams` that beam search cannot honour."""
    given = (name for name in _NOT_WITH_BEAMS if keywords.get(name) is not None)
    return next((name for name in given if keywords[name] not in _NOT_WITH_BEAMS[name]), None)


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """What is new since the last output."""
    FINAL_ONLY = 2
    """Everything, once, at the end."""


@refusing(UNSUPPORTED)
@dataclass(kw_only=True)
class SamplingParams:
    """How to generate for a prompt. The names and meanings are vLLM's: docs/reference/api.md."""

    n: Annotated[int, Meta(ge=1, le=16384)] = 1
    best_of: Annotated[int, Meta(ge=1, le=16384)] | None = None
    use_beam_search: bool = False
    length_penalty: Annotated[float, Meta(ge=-16, le=16)] = 1.0
    temperature: Annotated[float, Meta(ge=0, le=_LARGE)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    seed: Seed | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=1 / _LARGE, le=_LARGE)] = 1.0
    stop: str | _Words | None = None
    stop_token_ids: list[Count] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    max_tokens: Count | None = 16
    min_tokens: Count = 0
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    allowed_token_ids: Annotated[list[Count], Meta(min_length=1)] | None = None
    bad_words: _Words | None = None
    logits_processors: list[Any] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1)] | None = None
    truncation_side: Side | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    stream_interval: Positive | None = None
    rules: Rules | None = None

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            self.stop = [self.stop]
        check_fields(self)
        self._check_candidates()
        if self.rules and self.max_tokens is not None:  # max_tokens replaces the model's limit.
            self.rules = replace(self.rules, max_length=None, max_new_tokens=self.max_tokens)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise InvalidValue(
                "max_tokens=0 generates nothing; raise it, or set prompt_logprobs", "max_tokens"
            )
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidValue(
                f"min_tokens={self.min_tokens} is more than max_tokens={self.max_tokens}",
                "min_tokens",
            )
        if self.stop and not self.detokenize:
            raise InvalidValue("stop strings need text; set detokenize=True", "stop")
        if self.truncate_prompt_tokens == 0:
            raise InvalidValue(
                "truncate_prompt_tokens=0 leaves no prompt; use 1 or more, or -1 for what fits",
                "truncate_prompt_tokens",
            )
        if not all(map(callable, self.logits_processors or ())):
            raise InvalidValue("logits_processors must all be callable", "logits_processors")

    @property
    def candidates(self) -> int:
        """How many samples or beams the `n` answers are chosen from."""
        return self.best_of or self.n

    def _check_candidates(self) -> None:
        count, name = self.candidates, "best_of" if self.best_of else "n"
        if count < self.n:
            raise InvalidValue(f"best_of={count} must be at least n={self.n}", name)
        if not self.use_beam_search:
            if count > 1 and self.temperature == 0:
                raise InvalidValue(
                    f"{name}={count} greedy samples would be equal; raise temperature", name
                )
            if self.length_penalty != 1:
                raise InvalidValue("length_penalty needs use_beam_search", "length_penalty")
            return
        if count > MAX_BEAMS:
            raise InvalidValue(f"{count} beams are over the limit of {MAX_BEAMS}; use fewer", name)
        timed = self.rules and self.rules.timestamps and "rules"
        if option := against_beams(vars(self)) or timed:
            raise InvalidValue(f"beam search cannot honour {option}; leave it out", option)

    def clone(self) -> "SamplingParams":
        """A checked copy that shares no list with this one."""
        clone = copy(self)
        clone.__post_init__()
        return clone
