"""Telling the lower tiers what enters and leaves the device's cache."""

from collections.abc import Sequence

from octavo.core.transfers import STATE, Drop, Entry, Evict, Keep, Offloading
from octavo.engine.cache.watcher import CacheWatcher
from octavo.engine.offload.costs import Costs
from octavo.engine.offload.link import Link
from octavo.engine.prefixes import Prefix


class Journal(CacheWatcher):
    """Turns the changes to a prefix cache into transfers.

    Host memory gets an entry when the device evicts it, so the two hold different ones. The disk
    gets a page as soon as it is computed, so little is left to write when the process ends. It gets
    a snapshot only when its sequence stops: until then, most give way to a later one.
    """

    def __init__(self, link: Link, costs: Costs, offloading: Offloading, page_size: int) -> None:
        self._link = link
        self._costs = costs
        self._has_disk = offloading.has_disk
        self._state_bytes = offloading.entry_bytes[STATE]
        self._page_size = page_size

    def published(self, prefixes: Sequence[Prefix]) -> None:
        if self._has_disk and prefixes:
            self._link.queue(Keep([entry for prefix in prefixes for entry in _pages(prefix)]))

    def released(self, prefixes: Sequence[Prefix]) -> None:
        if self._has_disk and prefixes:
            entries = []
            for prefix in prefixes:
                entries += _pages(prefix)
                if prefix.states and self._is_worth_a_snapshot(prefix):
                    entries.append(Entry(prefix.digest, STATE, prefix.states[0]))
            self._link.queue(Keep(entries))

    def removed(self, prefix: Prefix, part: int, place: int, evicted: bool) -> None:
        if not prefix.digest:  # A beam's partial page, or an encoder's.
            return
        entry = Entry(prefix.digest, part, place)
        moves = evicted and (part != STATE or self._is_worth_a_snapshot(prefix))
        if moves and part == STATE and self._has_disk:  # Its sequence may still be running.
            self._link.queue(Keep([entry]))
        self._link.queue_removal(Evict if moves else Drop, entry)

    def _is_worth_a_snapshot(self, prefix: Prefix) -> bool:
        return self._costs.should_save(prefix.length * self._page_size, self._state_bytes)


def _pages(prefix: Prefix) -> list[Entry]:
    return [Entry(prefix.digest, group, page) for group, page in prefix.pages.items()]
