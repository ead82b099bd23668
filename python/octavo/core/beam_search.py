"""What `LLM.beam_search` takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass

from octavo.core.outputs import LogprobsByToken, RequestOutput
from octavo.core.sampling_params import SamplingParams
from octavo.core.validation import Positive, check_fields


@dataclass
class BeamSearchParams:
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
    tokens: list[int]
    """The prompt's and the beam's own, as `text` is."""
    logprobs: list[LogprobsByToken]
    cum_logprob: float
    text: str | None
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]
    """Best first."""


def beam_search_output(
    output: RequestOutput, text_of: Callable[[list[int]], str | None]
) -> BeamSearchOutput:
    sequences = []
    for beam in output.outputs:
        tokens, ending = (
            output.prompt_token_ids + beam.token_ids,
            (beam.finish_reason, beam.stop_reason),
        )
        scores = beam.logprobs or [], beam.cumulative_logprob or 0.0
        sequences.append(BeamSearchSequence(tokens, *scores, text_of(tokens), *ending))
    return BeamSearchOutput(sequences)
