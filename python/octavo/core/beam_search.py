"""The argument and the results of `LLM.beam_search`."""

from collections.abc import Callable
from dataclasses import dataclass

from octavo.core.outputs import LogprobsByToken, RequestOutput
from octavo.core.sampling_params import SamplingParams
from octavo.core.validation import Positive, check_fields


@dataclass
class BeamSearchParams:
    """The settings of `LLM.beam_search`. The names and meanings are vLLM's."""

    beam_width: Positive
    max_tokens: Positive
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False

    def __post_init__(self) -> None:
        check_fields(self)

    def sampling(self) -> SamplingParams:
        shared = {name: value for name, value in vars(self).items() if name != "beam_width"}
        return SamplingParams(n=self.beam_width, use_beam_search=True, logprobs=0, **shared)


@dataclass
class BeamSearchSequence:
    """One finished beam."""

    tokens: list[int]
    """The prompt's tokens and then the beam's. `text` includes the prompt too."""
    logprobs: list[LogprobsByToken]
    cum_logprob: float
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    """The best beams for one prompt."""

    sequences: list[BeamSearchSequence]
    """Best first."""


def beam_search_output(
    output: RequestOutput, text_of: Callable[[list[int]], str | None]
) -> BeamSearchOutput:
    sequences = []
    for beam in output.outputs:
        tokens = output.prompt_token_ids + beam.token_ids
        logprobs = beam.logprobs or [], beam.cumulative_logprob or 0.0
        ending = beam.finish_reason, beam.stop_reason
        sequences.append(BeamSearchSequence(tokens, *logprobs, text_of(tokens), *ending))
    return BeamSearchOutput(sequences)
