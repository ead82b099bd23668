"""The tier in host memory."""

from collections import OrderedDict

from octavo.core.transfers import Name
from octavo.runner.offload.copiers import Bytes


class HostTier:
    """Entries within a budget of bytes. The least recently used makes way. Not thread-safe."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self.entries: OrderedDict[Name, Bytes] = OrderedDict()  # The next to go comes first.

    def touch(self, name: Name) -> bool:
        """Mark an entry as just used. Returns whether it is here."""
        if found := name in self.entries:
            self.entries.move_to_end(name)
        return found

    def lend(self, name: Name) -> Bytes | None:
        """An entry that goes back to the device. This copy is then the first to make way."""
        if name in self.entries:
            self.entries.move_to_end(name, last=False)
        return self.entries.get(name)

    def put(self, name: Name, data: Bytes) -> None:
        if len(data) <= self.budget and not self.touch(name):
            self.entries[name] = data
            self.used += len(data)
            while self.used > self.budget:
                self.used -= len(self.entries.popitem(last=False)[1])

    def clear(self) -> None:
        self.entries.clear()
        self.used = 0
