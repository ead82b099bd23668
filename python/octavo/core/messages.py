"""The messages between frontend and engine: requests, aborts and controls in, reports out."""

from itertools import zip_longest
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple, replace

from octavo.core.lifecycle import LifecycleOperation
from octavo.core.rules import Rules

FinishReason = Literal["stop", "length", "abort", "error"]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]


class Sampling(Struct, frozen=True, kw_only=True):
    """The part of a request that the sampler reads, in token ids."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    """Tokens that end the sequence. They cannot be sampled before `min_tokens`."""
    logit_bias: dict[int, float] = {}
    allowed_tokens: list[int] | None = None
    bad_words: list[list[int]] = []
    processors: list[Any] = []
    rules: Rules | None = None
    logprobs_mode: LogprobsMode = "raw_logprobs"
    """What the logprobs of sampled tokens are. It is the default unless `logprobs` is set."""

    @property
    def is_processed(self) -> bool:
        return self.logprobs_mode.startswith("processed")

    @property
    def gives_logits(self) -> bool:
        return self.logprobs_mode.endswith("logits")


class Adapter(Struct, frozen=True):
    """A LoRA adapter that the frontend has checked, and where a runner finds its files."""

    digest: str
    """A hash of its weights and settings. Two adapters with one digest are the same."""
    path: str
    revision: str | None = None
    """The commit, for an adapter from the Hub."""
    tower_module: str | None = None
    """A module of the vision tower that it would change, so that it can serve only text."""


class MultiModalItem(Struct, frozen=True):
    """An image or the like, whose embeddings take the place of some of the prompt's."""

    digest: str
    positions: list[int]
    """The positions in the prompt that its embeddings fill, in rising order."""
    data: bytes
    """The preprocessed input, in a form that the model's family chooses."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its embeddings, if the model's rotary positions follow them."""
    bidirectional: bool = False
    """Whether the tokens of each unbroken run of its positions see each other both ways."""

    @property
    def spans(self) -> list[range]:
        """The runs of tokens that see each other both ways, so that no chunk may end within one."""
        spans: list[range] = []
        for position in self.positions if self.bidirectional else ():
            start = spans.pop().start if spans and spans[-1].stop == position else position
            spans.append(range(start, position + 1))
        return spans


class EncoderInput(Struct, frozen=True):
    """The text or audio that an encoder reads, and whose states the decoder attends to."""

    digest: str
    length: int
    """How many states the encoder makes of it."""
    data: bytes
    """The preprocessed input, in a form that the model's family chooses."""


class Beams(Struct, frozen=True):
    """The settings of a beam search."""

    width: int
    length_penalty: float


class Request(Struct, frozen=True, kw_only=True, tag=True):
    """A prompt with its settings, tokenised and fully validated: the engine refuses nothing."""

    id: str
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    seeds: tuple[int, ...] = (0,)
    """A random seed for each sample. Their number is the number of samples."""
    token_types: list[int] | None = None
    """For a pair of sentences, which one each token of the prompt is from. None means all 0."""
    cache_salt: str | None = None
    grammar: str | None = None
    """A Lark grammar that the output must match."""
    no_chunking: bool = False
    """The prompt is computed in one step or not at all, and shares no page with another."""
    adapter: Adapter | None = None
    media: tuple[MultiModalItem, ...] = ()
    source: EncoderInput | None = None
    beams: Beams | None = None
    """If set, the samples are the best beams, built from the top `sampling.logprobs` tokens."""
    resume_points: tuple[int, ...] = ()
    """Where later prompts are likely to part from this one. A recurrent state is kept there."""
    priority: int = 0
    """A request with a lower number starts sooner, and is preempted later."""
    progress: tuple[list[int] | None, ...] = ()
    """If an earlier engine began the request: each sample's tokens, or None if it has ended."""


class Abort(Struct, frozen=True, tag=True):
    """A message that ends a request early. The engine sends no delta for it."""

    request_id: str
    index: int | None = None
    """One sample, or None for all."""


class ResetPrefixCache(Struct, frozen=True, tag=True):
    """An operation that forgets every cached prefix. It returns False if sequences are running."""

    preempt: bool = False
    """Preempt the running sequences first, so that they compute their tokens again."""


Operation = ResetPrefixCache | LifecycleOperation
"""A change to a whole engine, which `Engine.control` makes between two steps."""


class Control(Struct, frozen=True, tag=True):
    """An operation for every replica to run. Each reports an `Answer` with the same id."""

    id: int
    operation: Operation


EngineInput = Request | Abort | Control
"""Whatever a frontend sends to an engine."""


class Answer(Struct, frozen=True):
    """The outcome of a `Control`."""

    control_id: int
    result: bool = False
    error: str | None = None
    refused: bool = False
    """Whether the error is the caller's, and has harmed nothing."""


class TokenLogprobs(Struct, frozen=True, array_like=True, gc=False):
    """A token's logprob and rank, and the likeliest tokens in its place."""

    logprob: float
    rank: int
    top_tokens: list[int]
    top_logprobs: list[float]


class Delta(Struct, omit_defaults=True):
    """What one step added to one sample of a request."""

    request_id: str
    index: int
    tokens: list[int] = []
    logprobs: list[TokenLogprobs] = []
    finish_reason: FinishReason | None = None
    error: str | None = None
    blameless: bool = False
    """The error ended a whole step, so it says nothing about this request."""
    cached_tokens: int | None = None
    """How much of the prompt was a prefix hit. Only in the first delta of the first sample."""
    started: float | None = None
    """When the sample was first scheduled, by `time.monotonic`. Only in that same delta."""
    prompt_logprobs: list[TokenLogprobs] | None = None
    """Logprobs of each prompt token but the first. Only in the same delta as `cached_tokens`."""
    pooled: bytes | None = None
    """The prompt's pooled hidden state in float32, from a model that embeds."""
    accepted_drafts: int = 0


def _sum(first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return tuple(map(sum, zip_longest(first, second, fillvalue=0)))
    return first + second


class EngineStats(Struct, frozen=True, array_like=True):
    """The engine's load. Each figure can be summed over several engines."""

    running: int = 0
    waiting: int = 0
    """Counts sequences, as `running` does. A request has one for each sample."""
    pages_held: int = 0
    pages: int = 0
    slots_held: int = 0
    slots: int = 0
    """The slots of recurrent state that sequences can get."""
    preemptions: int = 0
    """A total since the engine started, as are the fields below."""
    draft_rounds: int = 0
    draft_tokens: int = 0
    accepted_drafts: int = 0
    drafts_by_position: tuple[int, ...] = ()
    """How many rounds had a first draft, a second, and so on."""
    accepted_by_position: tuple[int, ...] = ()
    offload_sought: int = 0
    """Prompt tokens that were looked for in host memory and on disk."""
    offload_loaded: int = 0
    offload_skipped: int = 0
    """Those that were found, and that were faster to compute."""
    offload_written_bytes: int = 0
    offload_dropped_bytes: int = 0
    offload_disk_errors: int = 0
    offload_host_bytes: int = 0
    """Not a total, but what host memory holds now."""
    restarts: int = 0
    recovering: int = 0
    """1 while new requests wait for a restart, or for the search for its cause."""

    def __add__(self, other: "EngineStats") -> "EngineStats":
        return EngineStats(*map(_sum, astuple(self), astuple(other)))

    def totals(self) -> "EngineStats":
        """What is left of these figures once the engine is gone."""
        load = "running", "waiting", "pages_held", "pages", "slots_held", "slots"
        return replace(self, **dict.fromkeys(load, 0), offload_host_bytes=0, recovering=0)


class Report(Struct, frozen=True, omit_defaults=True):
    """An engine's message after each step, and now and then while it has no work."""

    deltas: list[Delta]
    stats: EngineStats
    in_control: bool = False
    """The engine now starts on a `Control`, which may take far longer than a step."""
    answer: Answer | None = None
    replica: int = 0
