"""Cross-attention pages: what an encoder made of a request's input, written once and shared."""

from collections.abc import Callable, Hashable

from octavo.core.messages import EncoderInput
from octavo.core.step import Limits, StepPlan
from octavo.engine.cache.pool import PagePool
from octavo.engine.prefixes import Prefix, PrefixIndex
from octavo.engine.sequence import RunningState, Sequence


class EncoderCache:
    """The cross-attention pages of each encoder input.

    Pages enter the prefix index as soon as they are allocated. The runner encodes an input first
    thing in the step that admits it, so no sequence can read them too early.
    """

    def __init__(
        self,
        limits: Limits,
        pool: PagePool,
        index: PrefixIndex,
        namespace: Callable[[Sequence], Hashable],
    ) -> None:
        self._limits = limits
        self._pool = pool
        self._index = index
        self._namespace = namespace

    def missing(self, sequence: Sequence) -> int:
        """How many pages the pool would have to give for the sequence's encoder input."""
        if (source := sequence.request.source) is None:
            return 0
        cached = self._entry(sequence).pages.values()
        if len(cached) < (count := self._limits.source_pages(source.length)):
            return count
        return count - sum(map(self._pool.is_held, cached))

    def admit(self, sequence: Sequence, state: RunningState, plan: StepPlan) -> EncoderInput | None:
        """Give a sequence its cross-attention pages. Returns its input if they are still blank."""
        if (source := sequence.request.source) is None:
            return None
        entry, count = self._entry(sequence), self._limits.source_pages(source.length)
        if blank := len(entry.pages) < count:
            self._pool.withdraw(entry)  # An encoder cannot write only the missing pages.
        groups = self._limits.cross_groups
        for i in range(count):
            page = self._pool.allocate() if blank else self._pool.share(entry.pages[i])
            self._pool.publish(page, entry, i)
            state.source_pages.append(page)
            group, column = divmod(i, self._limits.pages_for(source.length))
            plan.new_pages += groups[group], state.seq_index, column, page
        return source if blank else None

    def _entry(self, sequence: Sequence) -> Prefix:
        return self._index.get(self._namespace(sequence), None, [])
