"""What passes between engine and runner: a plan for each step, and its result."""

import sys
from collections.abc import Sequence
from functools import reduce
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from octavo.core.cache_spec import AnyCacheSpec, CrossCache, FullCache, WindowCache
from octavo.core.messages import Adapter, EncoderInput, MultiModalItem, Sampling, TokenLogprobs
from octavo.core.transfers import Offloading


class ExecutorFailed(RuntimeError):
    """The error raised when a runner is gone, so that no step can ever be run again."""


class RotaryRegimes(Struct, frozen=True):
    """How a model's rotary frequencies change beyond its original length. By default, never.

    A regime is a range of sequence lengths that rotate their keys alike.
    """

    original_length: int = sys.maxsize
    dynamic: bool = False
    """True for dynamic NTK: each length has its own frequencies, and cached keys keep theirs. False
    for LongRoPE: all long sequences share one set, by which every one of their keys must rotate."""

    def regime(self, rotary_length: int) -> int:
        """A number for the regime. Sequences may share pages only if they agree in it."""
        if rotary_length <= self.original_length:
            return 0
        return rotary_length if self.dynamic else 1

    def room(self, rotary_length: int, length: int) -> int:
        """How many more tokens can join a sequence's cached keys. Negative once too many have."""
        if self.dynamic or rotary_length > self.original_length:
            return sys.maxsize
        return self.original_length - length


class Setup(Struct, frozen=True, kw_only=True):
    """What is loaded, and on what, for the log. Sizes are of all ranks together."""

    device: str = ""
    kernels: str = ""
    dtype: str = ""
    weight_bytes: int = 0
    page_bytes: int = 0
    state_bytes: int = 0

    def __add__(self, other: "Setup") -> "Setup":
        sizes = "weight_bytes", "page_bytes", "state_bytes"
        return replace(self, **{name: getattr(self, name) + getattr(other, name) for name in sizes})


class Limits(Struct, frozen=True, kw_only=True):
    """What a loaded model and its cache can take. The runner reports it at start-up."""

    vocab_size: int
    max_length: int
    max_sequences: int
    max_step_tokens: int
    pages: int
    page_size: int
    groups: tuple[AnyCacheSpec, ...] = (FullCache(),)
    """The kind of each cache group. Those of cross-attention come last."""
    state_slots: int = 0
    """How many recurrent states the cache holds, or 0 if the model has no recurrent layer."""
    rotary: RotaryRegimes = RotaryRegimes()
    embedding_size: int = 0
    """The width of the model's embeddings, or 0 if it generates."""
    no_chunking: bool = False
    """Whether each prompt must be computed in one step, which then has room for the longest."""
    longest_span: int = 0
    """The most tokens in a row, such as an image's, that see each other both ways."""
    max_source_length: int = 0
    """The most states that the encoder of an encoder-decoder model makes."""
    lora_slots: int = 0
    stages: int = 1
    """Pipeline stages. With several, plans carry each sampled token back to the first."""
    replicas: int = 1
    """How many replicas share their experts, and so their steps. Each has these limits."""
    batch_invariant: bool = True
    """Whether the device rounds a token's sums alike in any step, as a CPU does."""
    lockstep: bool = False
    """Whether each rank plans for itself, so that no plan may depend on the clock."""
    cheap_rows: int = 8
    """About how many tokens a step computes in the time that it takes to read the weights."""
    draft_cost: float = 0.0
    """The draft model's weights as a fraction of the main model's: a first guess of its cost."""
    drafter_lags: bool = True
    """Whether it must first catch up on the tokens that it was not asked about. A head need not."""
    lookahead: int = 0
    """How many tokens after a page shape it too: one, if it holds a draft head's entries."""
    offloading: Offloading | None = None
    """The tiers of the prefix cache below the device's, if there are any."""
    setup: Setup = Setup()

    @staticmethod
    def common(each: "Sequence[Limits]") -> "Limits":
        """What all ranks of a model can take. They differ only in their memory and tiers."""
        sized = "pages", "state_slots", "max_sequences"
        least = {name: min(getattr(e, name) for e in each) for name in sized}
        tiers = [e.offloading for e in each if e.offloading]
        offloading = reduce(add, tiers).of_one(each[0].replicas) if tiers else None
        setup = reduce(add, (e.setup for e in each))
        return replace(each[0], **least, offloading=offloading, setup=setup)

    @property
    def token_groups(self) -> tuple[AnyCacheSpec, ...]:
        """The groups that cache a sequence's own tokens."""
        return tuple(group for group in self.groups if not isinstance(group, CrossCache))

    @property
    def full_groups(self) -> list[int]:
        """The numbers of the groups that keep every page."""
        return [g for g, kind in enumerate(self.groups) if isinstance(kind, FullCache)]

    @property
    def window_groups(self) -> list[int]:
        return [g for g, kind in enumerate(self.groups) if isinstance(kind, WindowCache)]

    @property
    def has_landmarks(self) -> bool:
        """Whether windows take so many pages that they stay cached only where hits may end."""
        return not self.state_slots and len(self.window_groups) >= 8 * len(self.full_groups) > 0

    @property
    def cross_groups(self) -> range:
        """The numbers of the groups that cache the encoder's states."""
        return range(len(self.token_groups), len(self.groups))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def source_pages(self, length: int) -> int:
        """The cross-attention pages for so many states of the encoder."""
        return len(self.cross_groups) * self.pages_for(length)

    def peak_pages(self, tokens: int) -> int:
        """The most pages that a sequence needs at once on its way to caching `tokens`."""
        return sum(g.peak_pages(tokens, self.max_step_tokens, self.page_size) for g in self.groups)


Grid = tuple[int, int, int]
"""An image whose positions follow its grid: its first token's place, its rows and its columns."""


class Admission(Struct, frozen=True, kw_only=True):
    """A sequence that starts or resumes, and takes over row `seq_index` of the runner's table."""

    seq_index: int
    tokens: list[int]
    """The prompt, and after a preemption the output so far."""
    prompt_length: int
    rotary_length: int
    """The token at `p` takes the frequencies of this length, or of `p + 1` if more."""
    shared: int
    """Tokens before this position are in shared pages, and must not be written again."""
    logprobs_from: int | None
    """The first token of the prompt that still needs its logprob."""
    sampling: Sampling
    seed: int
    token_types: list[int] | None = None
    adapter: Adapter | None = None
    lora_index: int | None = None
    media: tuple[MultiModalItem, ...] = ()
    """The items that have a position still to be computed."""
    grids: tuple[Grid, ...] = ()
    """Those of all the prompt's images, which shift the positions of the text after them."""
    source_length: int = 0
    source: EncoderInput | None = None
    """What the runner must encode before this step, or None if its pages are written already."""


class StepPlan(Struct):
    """The work of one step, from the scheduler to the runner.

    Sequence `i` has row `seq_indices[i]` and computes `counts[i]` tokens from `starts[i]` on. The
    runner has the token ids, including those that the scheduler has not heard of yet.
    """

    seq_indices: list[int] = []
    starts: list[int] = []
    counts: list[int] = []
    sampled: list[int] = []
    """The sequences, by place in the plan, that reach their last token and sample the next."""
    drafts: list[int] = []
    """For each of those, how many of its tokens are drafts. Each adds a row to the logits."""
    new_tokens: list[int] = []
    """Tokens that a runner cannot know, three numbers each: seq_index, position, token."""
    copies: list[int] = []
    """Pages to copy before the step, two numbers each: from, to."""
    new_pages: list[int] = []
    """Page table entries, four numbers each: group, seq_index, column, page."""
    state_sources: list[int] = []
    """With recurrent layers: the slot that each sequence starts from, or -1 for a zero state."""
    state_targets: list[int] = []
    """The states to keep, two numbers each: a token's row in the step, and the slot."""
    admissions: list[Admission] = []
    replica_tokens: list[int] = []
    """Where replicas share their experts: how many tokens each computes, which may be none."""


Masks = dict[int, bytes]
"""By row of the logits that a step samples: a bit for each token, set if it may be sampled."""


class StepResult(Struct):
    """What one step produced. Each dictionary is keyed by a sequence's place in the plan."""

    tokens: dict[int, list[int]] = {}
    """The drafts that were accepted, and one more."""
    logprobs: dict[int, list[TokenLogprobs]] = {}
    prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
    embeddings: dict[int, bytes] = {}
    errors: dict[int, str] = {}
    """Failures that end one sequence and harm no other."""
