"""The scheduler's record of one sample of a request."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from octavo.core.messages import Delta, FinishReason, Request, TokenLogprobs
from octavo.engine.grammars import Constraint, GrammarError
from octavo.engine.prefixes import Claim, Prefix


@dataclass(eq=False, slots=True)
class RunningState:
    """A running sequence's pages and progress. Preemption discards it, and its steps in flight."""

    seq_index: int
    pages: list[deque[int]]
    """By cache group: the pages up to column `columns`, less those behind the group's window."""
    columns: int
    """The width of the sequence's page tables."""
    computed: int
    """Tokens computed once the steps in flight are done."""
    published: int
    """Columns offered to the prefix index."""
    claim: Claim
    pending: int = 0
    """Tokens that steps in flight are sampling."""
    drafts: int = 0
    """Draft tokens not yet verified. `computed` includes them, and drops if they are rejected."""
    fresh: bool = True
    """Whether no step has been planned for the sequence since its admission."""
    source_pages: list[int] = field(default_factory=list)
    """The cross-attention pages, group after group."""
    borrowed: list[int] = field(default_factory=list)
    """By cache group: the parent beam's last page, held so that it lasts until it is copied."""

    def table_entries(self, first_column: int) -> Iterator[int]:
        """The page tables from a column on, in the form of `StepPlan.new_pages`."""
        for group, pages in enumerate(self.pages):
            columns = reversed(range(first_column, self.columns))
            for column, page in zip(columns, reversed(pages), strict=False):
                yield from (group, self.seq_index, column, page)


@dataclass(eq=False)
class Sequence:
    """One sample of a request: its tokens, and all else that outlasts a preemption."""

    request: Request
    index: int
    family: object
    """The same object for every sample of the request, and for no other sequence."""
    arrival: int
    tokens: list[int]
    rotary_length: int
    """The length of the prompt, or of the first beam's, until the sequence outgrows that regime."""
    constraint: Constraint | None = None
    prompt_logprobs: list[TokenLogprobs | None] = field(default_factory=lambda: [None])
    prefixes: list[Prefix] = field(default_factory=list)
    """The prefix that ends with each of the sequence's full pages."""
    awaited: Prefix | None = None
    """The end of a shared prefix that another sequence is computing."""
    cached_tokens: int | None = None
    started: float | None = None
    forks: bool = False
    """Whether beams will go on from the end of the prompt, so that a partly filled page is kept."""
    partial_page: Prefix | None = None
    """That page: the parent's until this sequence has run, and then its own."""
    spans: list[range] = field(init=False)
    """The runs of the prompt's tokens that see each other both ways."""

    def __post_init__(self) -> None:
        self.spans = [span for media in self.request.media for span in media.spans]

    @property
    def key(self) -> tuple[str, int]:
        return self.request.id, self.index

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_top_logprobs(self) -> int:
        """How many top tokens to keep with each logprob of the prompt, or -1 for no logprobs."""
        wanted = self.request.sampling.prompt_logprobs
        # The logprobs of one regime must not be cached with the pages of another.
        restarted = self.rotary_length > len(self.request.prompt)
        reported = self.request.progress and self.request.progress[0]
        return -1 if wanted is None or self.index or restarted or reported else wanted

    @property
    def logprobs_from(self) -> int | None:
        """The first token of the prompt that still needs its logprob."""
        done = len(self.prompt_logprobs)
        return done if self.num_top_logprobs >= 0 and done < len(self.request.prompt) else None

    def chunk_end(self, start: int, end: int) -> int:
        """Where a chunk may end, at `end` or before: anywhere but within a span."""
        for span in self.spans:
            if span.start < end < span.stop:
                return max(span.start, start)
        return end

    def fork(self, index: int, token: int) -> "Sequence":
        """A sequence whose prompt is this one's and one more token."""
        prompt = [*self.request.prompt, token]
        request = replace(self.request, prompt=prompt, seeds=(0,) * (index + 1))
        child = Sequence(
            request, index, self.family, self.arrival, list(prompt), self.rotary_length, forks=True
        )
        child.prefixes, child.partial_page = list(self.prefixes), self.partial_page
        return child

    def enter_regime(self) -> None:
        """Move to the rotary regime of the present length, where the old pages are of no use."""
        self.rotary_length, self.prefixes = len(self.tokens), []
        self.partial_page = self.awaited = None

    def advance(self, tokens: list[int], logprobs: list[TokenLogprobs]) -> Delta:
        """Append a step's tokens until one ends the sequence. A request may ask for none."""
        delta = Delta(self.request.id, self.index, finish_reason=None if tokens else "length")
        if self.index == 0 and self.generated == 0:
            delta.cached_tokens, delta.started = self.cached_tokens, self.started
            if self.num_top_logprobs >= 0:
                delta.prompt_logprobs = [s for s in self.prompt_logprobs if s is not None]
        for token in tokens:
            try:
                complete = self.constraint and self.constraint.advance(token)
            except GrammarError as error:
                return Delta(*self.key, finish_reason="error", error=f"its grammar failed: {error}")
            self.tokens.append(token)
            delta.tokens.append(token)
            delta.finish_reason = "stop" if complete else self._finish_reason(token)
            if delta.finish_reason:
                break
        delta.logprobs = logprobs[: len(delta.tokens)]
        delta.accepted_drafts = max(len(delta.tokens) - 1, 0)
        return delta

    def _finish_reason(self, token: int) -> FinishReason | None:
        rules = self.request.sampling.rules
        if rules and rules.forced(len(self.tokens) - 1, self.generated - 1) is not None:
            return "length"  # An end token that was forced marks the length limit.
        if token in self.request.sampling.stop_tokens:
            return "stop"
        return "length" if self.generated >= self.request.max_tokens else None
