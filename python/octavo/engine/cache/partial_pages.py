"""The pages that are not full at the end of a beam, which its forks copy and go on writing."""

from collections.abc import Iterable

from octavo.core.step import StepPlan
from octavo.engine.cache.pool import PagePool
from octavo.engine.prefixes import Prefix
from octavo.engine.sequence import Residence, Sequence


class Tails:
    """They wait in the pool like any cached page, but no index lists them."""

    def __init__(self, pool: PagePool, page_size: int) -> None:
        self._pool = pool
        self._size = page_size

    def keep(self, sequence: Sequence, residence: Residence) -> None:
        """Once its whole prompt is computed."""
        sequence.tail = None
        if len(sequence.request.prompt) % self._size:
            sequence.tail = Prefix(None)
            for group, pages in enumerate(residence.pages):
                self._pool.publish(pages[-1], sequence.tail, group)

    def copy(self, sequence: Sequence, residence: Residence, plan: StepPlan) -> None:
        """Start a fork from a copy of its parent's last pages, if they and all before are there."""
        tail, groups, known = sequence.tail, len(residence.pages), len(sequence.tokens) - 1
        if tail is None or len(tail.pages) < groups or residence.columns != known // self._size:
            return
        if self._pool.available >= 2 * groups:
            residence.borrowed = [self._pool.share(tail.pages[group]) for group in range(groups)]
            residence.columns += 1
            residence.computed = known
            for source, pages in zip(residence.borrowed, residence.pages, strict=True):
                pages.append(self._pool.allocate())
                plan.copies += source, pages[-1]

    def forget(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence.tail:
                self._pool.withdraw(sequence.tail)
