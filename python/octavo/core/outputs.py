"""The results that `LLM` and `AsyncLLM` return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

from octavo.core.lora_request import LoRARequest

if TYPE_CHECKING:
    from torch import Tensor

Output = TypeVar("Output")


@dataclass(slots=True)
class Logprob:
    """A token's log-probability at one position."""

    logprob: float
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


LogprobsByToken = dict[int, Logprob]
"""The logprobs at one position: the actual token first, then the likeliest ones."""


@dataclass
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[LogprobsByToken] | None
    finish_reason: str | None = None
    """"stop", "length" or "abort"."""
    stop_reason: int | str | None = None
    """The stop string or stop token. None for the model's own end of sequence."""
    num_accepted_draft_tokens: int = 0
    """A total so far, as `cumulative_logprob` is."""
    lora_request: LoRARequest | None = field(default=None, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestStateStats:
    """A request's progress so far. Each `_ts` is a `time.monotonic()`, or 0 until it happens."""

    arrival_time: float
    """The `time.time()` at which the request was queued."""
    queued_ts: float
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    last_token_ts: float = 0.0
    num_generation_tokens: int = 0

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts and self.first_token_ts - self.queued_ts


@dataclass
class RequestOutput:
    """The result of one prompt, with a `CompletionOutput` for each sample."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[LogprobsByToken | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    pooled: bytes | None = field(default=None, repr=False)
    """Not public: what a `PoolingRequestOutput` is made from."""
    encoder_prompt: str | None = None
    encoder_prompt_token_ids: list[int] | None = None
    """The encoder's input, for an encoder-decoder model. `prompt` is then the decoder's."""
    lora_request: LoRARequest | None = field(default=None, compare=False)
    metrics: RequestStateStats | None = field(default=None, compare=False)


class GenerationError(RuntimeError):
    """A request failed after it had started."""

    def __init__(self, message: str, outputs: Sequence[RequestOutput] = ()) -> None:
        super().__init__(message)
        self.outputs = outputs
        """All outputs of the call, when `LLM` raises this. Those that failed are not `finished`."""


@dataclass
class PoolingOutput:
    """An embedding, or a number for each label, as a float32 tensor."""

    data: "Tensor"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.equal(other.data)


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """The result of one input for a model that pools."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True


@dataclass
class EmbeddingOutput:
    """The embedding of one prompt."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """The result of one prompt for a model that embeds."""


@dataclass
class ClassificationOutput:
    """A number for each label: a probability, unless the model or the request asks for logits."""

    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """The result of one prompt for a model that classifies."""


@dataclass
class ScoringOutput:
    """How well a document matches a query. Higher is better."""

    score: float


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """The result of one pair of a query and a document."""
