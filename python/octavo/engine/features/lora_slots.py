"""Which adapter each of the runner's adapter slots holds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from octavo.core.messages import Adapter
from octavo.engine.sequence import Sequence


class LoraSlots:
    """The assignment of adapters to slots. An adapter keeps its slot while a sequence runs with
    it, and then until another adapter needs one.
    """

    def __init__(self, count: int, patience: int) -> None:
        self._count = count
        self._patience = patience
        self._slots: dict[str, int] = {}  # By digest, least recently used first.
        self._users: Counter[str] = Counter()

    def admissible(self, queue: Iterable[Sequence]) -> Iterator[Sequence]:
        """The sequences that need no slot or can have one, judged as each is asked for.

        One that must wait is passed by the next `patience` arrivals. Later ones with an adapter
        wait behind it, or they could keep every slot in use for ever.
        """
        horizon = math.inf
        for sequence in queue:
            adapter = sequence.request.adapter
            if adapter is None:
                yield sequence
            elif adapter.digest not in self._users and len(self._users) == self._count:
                horizon = min(horizon, sequence.arrival + self._patience)
            elif sequence.arrival <= horizon:
                yield sequence

    def acquire(self, adapter: Adapter | None) -> int | None:
        if adapter is None:
            return None
        if adapter.digest not in self._slots:
            slot = len(self._slots)
            if slot == self._count:
                slot = self._slots.pop(next(d for d in self._slots if d not in self._users))
            self._slots[adapter.digest] = slot
        self._users[adapter.digest] += 1
        return self._slots[adapter.digest]

    def release(self, adapter: Adapter | None) -> None:
        if adapter is not None:
            self._users -= Counter([adapter.digest])
            self._slots[adapter.digest] = self._slots.pop(adapter.digest)
