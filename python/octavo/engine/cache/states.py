"""Which slots of recurrent state a running sequence holds, reads and writes."""

from collections.abc import Iterable

from octavo.core.step import StepPlan
from octavo.engine.cache.pool import PagePool

ZERO_STATE = -1


class SequenceStates:
    """A running sequence's slots.

    It always has a working slot, which its steps update in place. Any other only keeps a state that
    a later step or sequence may start from, so a sequence never waits for one.

    Plans run in order. So a slot may be released while a step in flight uses it, as a page may.
    """

    def __init__(self, pool: PagePool, position: int, snapshot: int | None) -> None:
        self._pool = pool
        self.position = position
        """How many tokens the state has seen, once the steps in flight are done."""
        # Held first, or the working slot might evict it.
        self._source = ZERO_STATE if snapshot is None else pool.share(snapshot)
        self._working = pool.allocate()
        self._for_drafts: list[int] = []
        self._saved: dict[int, int] = {}  # By position: the slots that steps in flight leave.

    def reserve(self, drafts: int) -> None:
        """Take a slot for the state before each draft of the next step."""
        self._for_drafts += (self._pool.allocate() for _ in range(drafts))

    def plan(
        self, plan: StepPlan, row: int, count: int, drafts: int, snapshots: Iterable[int]
    ) -> list[int]:
        """Add the slots of `count` tokens, from `row` of the step on. The state at each position
        of `snapshots` is saved if there is a slot for it.

        Returns slots to release when the plan is complete: no other sequence of it may write them.
        """
        start, end = self.position, self.position + count
        saved = {position: self._for_drafts.pop() for position in range(end - drafts, end)}
        for position in snapshots:
            if position not in saved and self._pool.available:
                saved[position] = self._pool.allocate()
        self._saved |= saved
        targets = {end: self._working} | saved
        plan.state_sources.append(self._source)
        for position, slot in targets.items():
            plan.state_targets += row + position - start - 1, slot
        return self._move_to(end, targets[end])

    def rewind(self, position: int) -> None:
        """Go back to the state before a rejected draft."""
        if position < self.position:
            dropped = [self._saved.pop(later) for later in list(self._saved) if later > position]
            for slot in dropped + self._move_to(position, self._saved[position]):
                self._pool.release(slot)

    def take_saved(self, computed: int) -> list[tuple[int, int]]:
        """The position and slot of each state saved up to `computed`, for the caller to release."""
        return [(at, self._saved.pop(at)) for at in sorted(self._saved) if at <= computed]

    def release(self) -> None:
        for slot in *self._saved.values(), *self._move_to(0, ZERO_STATE), self._working:
            self._pool.release(slot)

    def _move_to(self, position: int, source: int) -> list[int]:
        """Have the next step start from `source`. Returns the slots that are no longer needed."""
        spent, self._for_drafts = self._for_drafts, []
        if self._source not in (ZERO_STATE, self._working):
            spent.append(self._source)
        if source not in (ZERO_STATE, self._working):
            self._pool.share(source)
        self.position, self._source = position, source
        return spent
