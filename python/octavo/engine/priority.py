"""The order of sequences: by their requests' priority, lowest number first, and then by arrival.

Without `scheduling_policy="priority"` every priority is 0, so the order is that of arrival.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Collection, Iterator

from octavo.engine.sequence import RunningState, Sequence


class WaitingQueue(Collection[Sequence]):
    """The sequences that wait, in the order in which they may start."""

    def __init__(self) -> None:
        self._lines: dict[int, OrderedDict[Sequence, None]] = {}
        self._priorities: list[int] = []  # The keys of `_lines`, sorted.
        self._length = 0

    def add(self, sequence: Sequence, first: bool = False) -> None:
        """Queue a sequence behind the others of its priority, or `first` among them."""
        if (priority := sequence.request.priority) not in self._lines:
            self._lines[priority] = OrderedDict()
            insort(self._priorities, priority)
        line = self._lines[priority]
        self._length += sequence not in line
        line[sequence] = None
        line.move_to_end(sequence, last=not first)

    def remove(self, sequence: Sequence) -> None:
        priority = sequence.request.priority
        del self._lines[priority][sequence]
        self._length -= 1
        if not self._lines[priority]:
            del self._lines[priority], self._priorities[bisect_left(self._priorities, priority)]

    def __iter__(self) -> Iterator[Sequence]:
        for priority in self._priorities:
            yield from self._lines[priority]

    def __len__(self) -> int:
        return self._length

    def __contains__(self, sequence: object) -> bool:
        return isinstance(sequence, Sequence) and sequence in self._lines.get(
            sequence.request.priority, ()
        )


def start_running(
    running: dict[Sequence, RunningState], sequence: Sequence, state: RunningState
) -> None:
    """Add a sequence ahead of the less urgent ones, which get tokens later and lose pages first."""
    behind = []
    while running and next(reversed(running)).request.priority > sequence.request.priority:
        behind.append(running.popitem())
    running[sequence] = state
    running.update(reversed(behind))
