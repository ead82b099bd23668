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
    """What a sequence holds while it runs. Preemption discards it, and its steps in flight."""

    seq_index: int
    pages: list[deque[int]]
    """By cache group: the pages up to column `columns`, less those behind the group's window."""
    columns: int
    computed: int
    """Tokens computed once the steps in flight are done."""
    published: int
    """Pages offered to the prefix index."""
    claim: Claim
    unseen: int = 0
    """Tokens that steps in flight are drawing."""
    drafts: int = 0
    """In flight. Until they are judged, `computed` is only a hope."""
    fresh: bool = True
    """Whether no step has been planned for the sequence since its admission."""
    source_pages: list[int] = field(default_factory=list)
    borrowed: list[int] = field(default_factory=list)
    """By cache group: the pages that its last are copied from, held until that is done."""

    def table_entries(self, first_column: int) -> Iterator[int]:
        """Its page table from a column on, in the form of `StepPlan.new_pages`."""
        for group, pages in enumerate(self.pages):
            columns = reversed(range(first_column, self.columns))
            for column, page in zip(columns, reversed(pages), strict=False):
                yield from (group, self.seq_index, column, page)


@dataclass(eq=False)
class Sequence:
    request: Request
    index: int
    family: object
    """The same object for every sample of the request, and for no other sequence."""
    arrival: int
    tokens: list[int]
    rotary_length: int
    """That of its prompt, or of its first beam's, until it outgrows their rotary regime."""
    constraint: Constraint | None = None
    prompt_scores: list[TokenLogprobs | None] = field(default_factory=lambda: [None])
    prefixes: list[Prefix] = field(default_factory=list)
    awaited: Prefix | None = None
    """The end of a shared prefix that another sequence is computing."""
    cached_tokens: int | None = None
    forks: bool = False
    """Others will go on from the end of its prompt, so even a page that is not full is kept."""
    partial_page: Prefix | None = None
    """That page: its parent's until it has run, and then its own."""

    @property
    def key(self) -> tuple[str, int]:
        return self.request.id, self.index

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def num_top_logprobs(self) -> int:
        """How many top tokens to keep with each score of the prompt; -1 not to score it."""
        wanted = self.request.sampling.prompt_logprobs
        # The scores of one regime must not be cached with the pages of another.
        restarted = self.rotary_length > len(self.request.prompt)
        return -1 if wanted is None or self.index or restarted else wanted

    @property
    def score_from(self) -> int | None:
        """The first token of the prompt that still needs a score."""
        done = len(self.prompt_scores)
        return done if self.num_top_logprobs >= 0 and done < len(self.request.prompt) else None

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
        """Take the rotary regime of its present length, in which none of its old pages count."""
        self.rotary_length, self.prefixes = len(self.tokens), []
        self.partial_page = self.awaited = None

    def advance(self, tokens: list[int], scores: list[TokenLogprobs]) -> Delta:
        """Take what a step drew, up to where it ends. A request that only scores draws nothing."""
        delta = Delta(self.request.id, self.index, finish_reason=None if tokens else "length")
        if self.index == 0 and self.generated == 0:
            delta.cached_tokens = self.cached_tokens
            if self.num_top_logprobs >= 0:
                delta.prompt_scores = [s for s in self.prompt_scores if s is not None]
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
        delta.scores = scores[: len(delta.tokens)]
        delta.accepted_drafts = max(len(delta.tokens) - 1, 0)
        return delta

    def _finish_reason(self, token: int) -> FinishReason | None:
        rules = self.request.sampling.rules
        if rules and rules.forced(len(self.tokens) - 1, self.generated - 1) is not None:
            return "length"  # A forced end token is a cut, and not a stop.
        if token in self.request.sampling.stop_tokens:
            return "stop"
        return "length" if self.generated >= self.request.max_tokens else None
