"""The pool of equal-sized pages."""

from collections import OrderedDict
from collections.abc import Callable
from operator import attrgetter

from octavo.engine.prefixes import Prefix


class PagePool:
    """Reference counts of pages. A published page that nobody holds stays cached until evicted.

    The slots of recurrent states are pooled in the same way. `entries` is where a prefix lists
    what it has of this pool.
    """

    def __init__(
        self, size: int, entries: Callable[[Prefix], dict[int, int]] = attrgetter("pages")
    ) -> None:
        self.size = size
        self._entries = entries
        self._holders: dict[int, int] = {}
        self._published: dict[int, tuple[Prefix, int]] = {}
        # In the order that they are handed out. Recycling first keeps the touched memory small.
        self._recycled: list[int] = []
        self._untouched = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._demoted: OrderedDict[int, None] = OrderedDict()  # Idle too, and evicted first.
        self.on_removal: Callable[[Prefix, int, int, bool], None] = lambda *_: None
        """Gets the prefix, group and page that stop being offered, and whether it merits saving."""

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def allocate(self) -> int:
        """Take a free page, or else evict the cached one that has been idle the longest."""
        if self._recycled:
            page = self._recycled.pop()
        elif self._untouched < self.size:
            page, self._untouched = self._untouched, self._untouched + 1
        else:
            merits_saving = not self._demoted
            page, _ = (self._demoted or self._idle).popitem(last=False)
            prefix, group = self._published.pop(page)
            del self._entries(prefix)[group]
            self.on_removal(prefix, group, page, merits_saving)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._demoted.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        del self._holders[page]
        if page in self._published:
            self._idle[page] = None
        else:
            self._recycled.append(page)

    def publish(self, page: int, prefix: Prefix, group: int) -> None:
        """Offer a page to others, unless they have one already."""
        if group not in (entries := self._entries(prefix)):
            entries[group] = page
            self._published[page] = prefix, group

    def demote(self, page: int) -> None:
        """Have a cached page that nobody holds be evicted before all others, and not be saved."""
        if page in self._idle:
            self._demoted[page] = self._idle.pop(page)

    def withdraw(self, prefix: Prefix) -> None:
        """Stop offering a prefix's pages, so that they are recycled before any other is evicted."""
        while entries := self._entries(prefix):
            group, page = entries.popitem()
            del self._published[page]
            self.on_removal(prefix, group, page, False)
            if not self.is_held(page):
                del (self._demoted if page in self._demoted else self._idle)[page]
                self._recycled.append(page)

    def withdraw_all(self) -> None:
        for prefix, _ in list(self._published.values()):
            self.withdraw(prefix)
