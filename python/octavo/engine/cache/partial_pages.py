"""The pages that are not full at the end of a beam, which its forks copy and go on writing."""

from collections.abc import Iterable

from octavo.core.step import StepPlan
from octavo.engine.cache.pool import PagePool
from octavo.engine.prefixes import Prefix
from octavo.engine.sequence import RunningState, Sequence


class PartialPageCache:
    """Keeps each beam's partly filled last page for its children to copy. Such a page can be
    evicted, and is not in the prefix index.
    """

    def __init__(self, pool: PagePool, page_size: int, groups: int) -> None:
        self._pool = pool
        self._size = page_size
        self._groups = groups

    def keep(self, sequence: Sequence, state: RunningState) -> None:
        """Keep a beam's last page, once its whole prompt is computed."""
        sequence.partial_page = None
        if len(sequence.request.prompt) % self._size:
            sequence.partial_page = Prefix(None)
            for group, pages in enumerate(state.pages):
                self._pool.publish(pages[-1], sequence.partial_page, group)

    def fits(self, sequence: Sequence, hit: int) -> bool:
        """Whether a fork's parent has left its last pages, and a hit ends where they begin."""
        kept = sequence.partial_page
        whole = kept is not None and len(kept.pages) == self._groups
        return whole and hit == (len(sequence.tokens) - 1) // self._size

    def copy(self, sequence: Sequence, state: RunningState, plan: StepPlan) -> None:
        """Start a fork from a copy of its parent's last pages, if they and all before are there."""
        kept, groups, known = sequence.partial_page, self._groups, len(sequence.tokens) - 1
        if kept and self.fits(sequence, state.columns) and self._pool.available >= 2 * groups:
            state.borrowed = [self._pool.share(kept.pages[group]) for group in range(groups)]
            state.columns += 1
            state.computed = known
            for source, pages in zip(state.borrowed, state.pages, strict=True):
                pages.append(self._pool.allocate())
                plan.copies += source, pages[-1]

    def forget(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.partial_page:
                self._pool.withdraw(sequence.partial_page)
