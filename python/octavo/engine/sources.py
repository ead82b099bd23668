"""Cross-attention pages: what an encoder made of a request's source, written once and shared."""

from collections.abc import Hashable

from octavo.core.messages import Source
from octavo.core.step import Limits
from octavo.engine.pool import PagePool
from octavo.engine.prefixes import Prefix, PrefixIndex


class SourcePages:
    """They enter the index as they are allocated: the runner encodes a source first thing in the
    step that admits it, so no reader can come too early.
    """

    def __init__(self, limits: Limits, pool: PagePool, index: PrefixIndex) -> None:
        self._limits = limits
        self._pool = pool
        self._index = index

    def missing(self, source: Source, namespace: Hashable) -> int:
        """How many pages the pool would have to give."""
        cached = self._entry(namespace).pages.values()
        if len(cached) < (count := self._limits.source_pages(source.length)):
            return count
        return count - sum(map(self._pool.is_held, cached))

    def acquire(self, source: Source, namespace: Hashable) -> tuple[list[int], bool]:
        """The pages of each cross group in turn, and whether they are yet to be written."""
        entry, count = self._entry(namespace), self._limits.source_pages(source.length)
        if len(entry.pages) == count:
            return [self._pool.share(entry.pages[i]) for i in range(count)], False
        self._pool.withdraw(entry)  # An encoder cannot make a part.
        pages = [self._pool.allocate() for _ in range(count)]
        for i, page in enumerate(pages):
            self._pool.publish(page, entry, i)
        return pages, True

    def _entry(self, namespace: Hashable) -> Prefix:
        return self._index.get(namespace, None, [])
