"""Beam search, as rounds of sequences that each give the logprobs of one next token.

Between rounds a search holds nothing: its pages wait in the cache, where each beam of the next
round shares its parent's full pages and copies the last. So a search needs no rules of its own for
admission or preemption, and a beam whose pages were evicted computes them again.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from octavo.core.messages import Beams, Delta, Request, TokenLogprobs
from octavo.core.rules import Rules
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence


@dataclass(frozen=True)
class _Beam:
    """A token, linked to the beam that it extends."""

    parent: "_Beam | None"
    token: int
    logprobs: TokenLogprobs
    total: float
    length: int

    def path(self) -> list["_Beam"]:
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


@dataclass
class _Search:
    """One request's beams: those of the current round, and the best that have ended."""

    request: Request
    options: Beams
    rules: Rules
    vocab_size: int
    round: list[tuple[Sequence, _Beam | None]] = field(default_factory=list)
    parents: list[Sequence] = field(default_factory=list)
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)
    finished: list[_Beam] = field(default_factory=list)
    """The best so far, best first."""
    cached_tokens: int | None = None
    started: float | None = None

    def merit(self, beam: _Beam, length: int | None = None) -> float:
        """The beam's total logprob with the length penalty, by which beams are ranked."""
        forced = self.rules.forced_opening
        # transformers forces an opening only where the decoder has no prompt of the user's.
        counted = (length or beam.length) + (
            forced if len(self.request.prompt) == 1 + forced else 0
        )
        return beam.total / counted**self.options.length_penalty

    def step_after(self, tokens: list[int]) -> Request:
        """The request for the next token's top logprobs, with a spare for each banned token."""
        sampling = self.request.sampling
        wanted = min((sampling.logprobs or 0) + len(self._banned(tokens)), self.vocab_size)
        sampling = replace(sampling, logprobs=wanted, rules=None)
        return replace(self.request, prompt=tokens, max_tokens=1, seeds=(0,), sampling=sampling)

    def advance(self) -> list[tuple[Sequence, _Beam]]:
        """The beams that go on, each with the sequence that it extends. Empty at the end."""
        width, stops = self.options.width, self.request.sampling.stop_tokens
        going: list[tuple[Sequence, _Beam]] = []
        candidates = sorted(self._candidates(), key=lambda pair: -pair[1].total)
        for rank, (sequence, beam) in enumerate(candidates):
            if beam.token not in stops and beam.length < self.request.max_tokens:
                going.append((sequence, beam))
            elif rank < width:
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=self.merit, reverse=True)[:width]
        return going[:width] if going and self._may_improve(going[0][1]) else []

    def answers(self) -> Iterator[Delta]:
        request = self.request
        for index in range(len(request.seeds)):
            path = self.finished[index].path() if index < len(self.finished) else []
            stopped = path and path[-1].token in request.sampling.stop_tokens
            if self.rules.forced(len(request.prompt) + len(path) - 1, len(path) - 1) is not None:
                stopped = False
            yield Delta(
                request.id,
                index,
                tokens=list(map(attrgetter("token"), path)),
                logprobs=list(map(attrgetter("logprobs"), path)),
                finish_reason="stop" if stopped else "length",
                cached_tokens=None if index else self.cached_tokens,
                started=None if index else self.started,
            )

    def _may_improve(self, best: _Beam) -> bool:
        """Whether to go on. By default, as in transformers, `best` counts at its present length."""
        if len(self.finished) < self.options.width:
            return True
        if self.rules.early_stopping is True:
            return False
        hopeful = self.rules.early_stopping == "never" and self.options.length_penalty > 0
        length = self.request.max_tokens if hopeful else best.length
        return self.merit(best, length) > self.merit(self.finished[-1])

    def _banned(self, tokens: list[int]) -> set[int]:
        generated = len(tokens) - len(self.request.prompt)
        always = self.rules.banned_at(len(tokens), generated, self.request.sampling.stop_tokens)
        return {*always, *self.rules.banned_after(tokens)}

    def _candidates(self) -> Iterator[tuple[Sequence, _Beam]]:
        sampling = self.request.sampling
        for index, (sequence, parent) in enumerate(self.round):
            top, tokens = self.logprobs[index], sequence.request.prompt
            total, length = (parent.total, parent.length) if parent else (0.0, 0)
            if (forced := self.rules.forced(len(tokens), length)) is not None:
                certain = TokenLogprobs(0.0, 1, [forced], [0.0])
                yield sequence, _Beam(parent, forced, certain, total, length + 1)
                continue
            banned = self._banned(tokens)
            if length < sampling.min_tokens:
                banned |= sampling.stop_tokens
            for rank, token in enumerate(top.top_tokens):
                if token not in banned:
                    own = replace(top, logprob=top.top_logprobs[rank], rank=rank + 1)
                    yield sequence, _Beam(parent, token, own, total + own.logprob, length + 1)


class BeamSearches:
    """The beam searches in progress. Each submits its beams to the scheduler, a round at a time."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._searches: dict[str, _Search] = {}

    def add(self, request: Request, options: Beams) -> None:
        rules, vocab_size = request.sampling.rules or Rules(), self._scheduler.vocab_size
        search = self._searches[request.id] = _Search(request, options, rules, vocab_size)
        (root,) = self._scheduler.add(search.step_after(request.prompt))
        root.forks = True
        search.round = [(root, None)]

    def abort(self, request_id: str) -> None:
        if search := self._searches.pop(request_id, None):
            self._scheduler.abort(request_id)
            self._scheduler.cache.forget_forks(search.parents + [s for s, _ in search.round])

    def filter(self, deltas: Iterable[Delta]) -> Iterator[Delta]:
        """Take the deltas of beams out, and put those of searches that have ended in."""
        failed = set()
        for delta in deltas:
            search = self._searches.get(delta.request_id)
            if delta.request_id in failed:
                continue
            if search is None:
                yield delta
            elif delta.error:
                failed.add(delta.request_id)
                self.abort(delta.request_id)
                yield replace(delta, index=0)
            else:
                yield from self._take(search, delta)

    def _take(self, search: _Search, delta: Delta) -> Iterator[Delta]:
        if search.cached_tokens is None:
            search.cached_tokens, search.started = delta.cached_tokens, delta.started
        search.logprobs[delta.index] = delta.logprobs[0]
        if len(search.logprobs) < len(search.round):
            return
        if not (going := search.advance()):
            self.abort(delta.request_id)
            yield from search.answers()
            return
        self._scheduler.cache.forget_forks(search.parents)
        search.parents, search.logprobs = [sequence for sequence, _ in search.round], {}
        search.round = [
            (parent.fork(index, beam.token), beam) for index, (parent, beam) in enumerate(going)
        ]
        for sequence, _ in search.round:
            sampling = search.step_after(sequence.request.prompt).sampling
            sequence.request = replace(sequence.request, sampling=sampling)
        self._scheduler.resume([sequence for sequence, _ in search.round])
