"""The cache of a model whose windows take many times the pages of what it keeps for good.

DeepSeek-V4 has about thirty pages of windows for each page of pooled entries. Were they all cached
alike, the pool would hold a thirtieth of the prefixes that it can. But a hit needs the windows only
where it ends. So their pages are the first to be evicted, other than before a landmark:

- the end of a prompt, and the `resume_points` that the frontend found in it;
- where a prompt leaves the pages of another, be they cached or still to be computed;
- a sequence's latest full page;
- every so many pages that the windows there take as much room as the entries between.
"""

from collections.abc import Collection
from itertools import takewhile

from octavo.core.step import Limits
from octavo.engine.batch import ScheduledBatch
from octavo.engine.cache.manager import CacheManager
from octavo.engine.sequence import RunningState, Sequence


class LandmarkCacheManager(CacheManager):
    """A `CacheManager` that lets go of windows' pages first, unless a landmark needs them."""

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        super().__init__(limits, prefix_caching)
        self._windows = limits.window_groups
        self._lasting = limits.full_groups[0]
        self._interval = len(self._windows) // len(limits.full_groups)

    def find_hit(self, sequence: Sequence) -> int | None:
        hit = super().find_hit(sequence)
        known = takewhile(lambda p: p.claim or self._lasting in p.pages, sequence.prefixes)
        self._mark(sequence, sum(1 for _ in known))
        return hit

    def admit(self, sequence: Sequence, hit: int, seq_index: int) -> RunningState:
        request = sequence.request
        self._mark(sequence, hit)
        for position in len(request.prompt), *request.resume_points:
            self._mark(sequence, (position - self._limits.lookahead) // self._size)
        return super().admit(sequence, hit, seq_index)

    def complete(self, step: ScheduledBatch, waiting: Collection[Sequence]) -> None:
        self._look_ahead(step, waiting)

    def commit(self, sequence: Sequence, state: RunningState, computed: int) -> None:
        before = state.published
        super().commit(sequence, state, computed)
        if not before < state.published <= len(sequence.prefixes):
            return
        for g in self._windows:
            first, end = (self._first_column(self._groups[g], n) for n in (before, state.published))
            for column in range(first, end):
                page = sequence.prefixes[column].pages.get(g)
                if page is not None and not self._is_needed(sequence, g, column):
                    self.pool.demote(page)

    def _mark(self, sequence: Sequence, hit: int) -> None:
        """Make a landmark of the end of so many of the sequence's pages."""
        if 0 < hit <= len(sequence.prefixes):
            sequence.prefixes[hit - 1].is_landmark = True

    def _is_needed(self, sequence: Sequence, group: int, column: int) -> bool:
        """Whether a hit that ends at a landmark would need this page."""
        later = range(column + 1, len(sequence.prefixes) + 1)
        hits = takewhile(lambda hit: self._first_column(self._groups[group], hit) <= column, later)
        return any(h % self._interval == 0 or sequence.prefixes[h - 1].is_landmark for h in hits)
