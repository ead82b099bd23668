"""Beam search, as rounds of sequences that each score one next token.

Between rounds a search holds nothing: its pages wait in the cache, where each beam of the next
round shares its parent's full pages and copies the last. So it needs no rules of its own for slots
or preemption, and a beam whose pages were evicted computes them again.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from msgspec.structs import replace

from octavo.core.messages import Beams, Delta, Request, Score
from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import Sequence


@dataclass(frozen=True)
class _Beam:
    """A token, linked to the beam that it extends."""

    parent: "_Beam | None"
    token: int
    score: Score
    total: float
    length: int

    def path(self) -> list["_Beam"]:
        path = [self]
        while parent := path[-1].parent:
            path.append(parent)
        return path[::-1]


@dataclass
class _Search:
    request: Request
    options: Beams
    round: list[tuple[Sequence, _Beam | None]]
    parents: list[Sequence] = field(default_factory=list)
    scores: dict[int, Score] = field(default_factory=dict)
    finished: list[_Beam] = field(default_factory=list)
    """The best so far, best first."""
    cached_tokens: int | None = None

    def merit(self, beam: _Beam) -> float:
        return beam.total / beam.length**self.options.length_penalty

    def advance(self) -> list[tuple[Sequence, _Beam]]:
        """The beams that go on, each with the sequence that it extends. None once it is over."""
        width, stops = self.options.width, self.request.sampling.stop_tokens
        going: list[tuple[Sequence, _Beam]] = []
        candidates = sorted(self._candidates(), key=lambda pair: -pair[1].total)
        for rank, (sequence, beam) in enumerate(candidates):
            if beam.token not in stops and beam.length < self.request.max_tokens:
                going.append((sequence, beam))
            elif rank < width:
                self.finished.append(beam)
        self.finished = sorted(self.finished, key=self.merit, reverse=True)[:width]
        enough = len(self.finished) == width
        # As transformers does, judge the best beam by its present length.
        if going and enough and self.merit(going[0][1]) <= self.merit(self.finished[-1]):
            return []
        return going[:width]

    def answers(self) -> Iterator[Delta]:
        request = self.request
        for index in range(len(request.seeds)):
            path = self.finished[index].path() if index < len(self.finished) else []
            stopped = path and path[-1].token in request.sampling.stop_tokens
            yield Delta(
                request.id,
                index,
                tokens=list(map(attrgetter("token"), path)),
                scores=list(map(attrgetter("score"), path)),
                finish_reason="stop" if stopped else "length",
                cached_tokens=None if index else self.cached_tokens,
            )

    def _candidates(self) -> Iterator[tuple[Sequence, _Beam]]:
        sampling = self.request.sampling
        for index, (sequence, parent) in enumerate(self.round):
            top = self.scores[index]
            total, length = (parent.total, parent.length) if parent else (0.0, 0)
            for rank, token in enumerate(top.top_tokens):
                if length >= sampling.min_tokens or token not in sampling.stop_tokens:
                    score = replace(top, logprob=top.top_logprobs[rank], rank=rank + 1)
                    yield sequence, _Beam(parent, token, score, total + score.logprob, length + 1)


class BeamSearches:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._searches: dict[str, _Search] = {}

    def add(self, request: Request, options: Beams) -> None:
        (root,) = self._scheduler.add(replace(request, max_tokens=1, seeds=(0,)))
        root.forks = True
        self._searches[request.id] = _Search(request, options, [(root, None)])

    def abort(self, request_id: str) -> None:
        if search := self._searches.pop(request_id, None):
            self._scheduler.abort(request_id)
            self._scheduler.cache.tails.forget(search.parents + [s for s, _ in search.round])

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
            search.cached_tokens = delta.cached_tokens
        search.scores[delta.index] = delta.scores[0]
        if len(search.scores) < len(search.round):
            return
        if not (going := search.advance()):
            self.abort(delta.request_id)
            yield from search.answers()
            return
        self._scheduler.cache.tails.forget(search.parents)
        search.parents, search.scores = [sequence for sequence, _ in search.round], {}
        search.round = [
            (parent.fork(index, beam.token), beam) for index, (parent, beam) in enumerate(going)
        ]
        self._scheduler.resume([sequence for sequence, _ in search.round])
