"""The cache of a model with recurrent layers: pages, and snapshots of the state.

A state cannot be rewound, so a prefix hit ends where a snapshot was kept. A snapshot is as large as
thousands of tokens' pages, so one is kept only where another request is likely to resume:

- at the end of a prompt, and at the `resume_points` that the frontend found in it;
- where a prompt leaves the pages of another, be they cached or still to be computed;
- at a sequence's latest full page, for the next turn of a chat, and for after a preemption.

All but a beam's are at the end of a page. Keeping one costs no copy: a step writes it to a slot.
"""

from collections import OrderedDict, deque
from collections.abc import Collection, Iterable, Iterator
from heapq import merge
from operator import attrgetter

from octavo.core.step import Limits, StepPlan
from octavo.core.transfers import STATE
from octavo.engine.batch import ScheduledBatch
from octavo.engine.cache.manager import CacheManager
from octavo.engine.cache.pool import PagePool
from octavo.engine.cache.states import SequenceStates
from octavo.engine.cache.watcher import CacheWatcher
from octavo.engine.prefixes import Prefix
from octavo.engine.sequence import RunningState, Sequence

_POPULAR = 2  # The least demand of a snapshot that is held.


class HybridCacheManager(CacheManager):
    """A `CacheManager` that also owns the pool of state slots."""

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        super().__init__(limits, prefix_caching)
        self.slots = PagePool(limits.state_slots, attrgetter("states"))
        self._states: dict[RunningState, SequenceStates] = {}
        self._trails: dict[RunningState, _Trail] = {}
        # An eighth of the slots is for popular snapshots, and another is left by admissions. Or a
        # long queue would take every slot as it comes free, and no snapshot could be made.
        self._eighth = (limits.state_slots + 4) // 8
        self._popular = _PopularSnapshots(self.slots, self._eighth)
        self._crowded = False  # Whether the last plan left sequences waiting, and few slots.

    def watch(self, watcher: CacheWatcher) -> None:
        super().watch(watcher)
        self.slots.on_removal = lambda prefix, _, *how: watcher.removed(prefix, STATE, *how)

    def pool_of(self, part: int) -> PagePool:
        return self.slots if part == STATE else self.pool

    def longest_hit(self, sequence: Sequence, prefixes: list[Prefix]) -> int:
        return self._last_snapshot(sequence, prefixes, list(self._hits(sequence, prefixes)))

    def parts_of_hit(self, sequence: Sequence, hit: int) -> Iterator[tuple[Prefix, int]]:
        yield from super().parts_of_hit(sequence, hit)
        yield sequence.prefixes[hit - 1], STATE

    def parts_beyond(self, sequence: Sequence, hit: int) -> Iterator[tuple[Prefix, int]]:
        states = ((prefix, STATE) for prefix in sequence.prefixes[hit:])
        return merge(super().parts_beyond(sequence, hit), states, key=lambda part: part[0].length)

    def find_hit(self, sequence: Sequence) -> int | None:
        """A hit that ends at a snapshot. If more pages match, ask for one where they end."""
        if sequence.awaited and sequence.awaited.claim:
            return None
        prefixes = self._prefixes(sequence, len(sequence.tokens))
        hits = list(self._hits(sequence, prefixes))
        sequence.awaited = None
        if self._can_fork(sequence, hits[-1]):
            return hits[-1]
        hit = self._last_snapshot(sequence, prefixes, hits)
        junction = self._reach(sequence, hits[-1] + self._coming(sequence, prefixes[hits[-1] :]))
        if junction > hit:
            shared = prefixes[junction - 1]
            shared.wants_snapshot, shared.demand = True, max(shared.demand, _POPULAR)
            sequence.awaited = shared if self._coming(sequence, [shared]) else None
        return None if sequence.awaited else hit

    def has_room(self, sequence: Sequence, hit: int) -> bool:
        _, resumed = self._resumed_from(sequence, hit)
        unheld = resumed is not None and not self.slots.is_held(resumed.states[0])
        return self.slots.available > self._eighth + unheld and super().has_room(sequence, hit)

    def admit(self, sequence: Sequence, hit: int, seq_index: int) -> RunningState:
        position, resumed = self._resumed_from(sequence, hit)
        states = SequenceStates(self.slots, position, resumed.states[0] if resumed else None)
        if resumed and resumed is not sequence.partial_page:
            resumed.demand += 1
            self._popular.offer(resumed)
            # The logits before a snapshot cannot be computed again: see `_reach`.
            if sequence.logprobs_from and sequence.logprobs_from <= position:
                self._copy_logprobs(sequence, hit + 1)
        state = super().admit(sequence, hit, seq_index)
        self._states[state], self._trails[state] = states, _Trail(self.slots, self._size // 4)
        last = self._reach(sequence, len(sequence.request.prompt) // self._size)
        points = (point - self._limits.lookahead for point in sequence.request.resume_points)
        for column in last, *(point // self._size for point in points):
            if hit < column <= len(sequence.prefixes) and not sequence.forks:
                sequence.prefixes[column - 1].wants_snapshot = True
        return state

    def fork(self, sequence: Sequence, state: RunningState, plan: StepPlan) -> None:
        if self._states[state].position > state.computed:  # Its parent's state was still there.
            super().fork(sequence, state, plan)

    def most_drafts(self) -> int:
        # Starting one more sequence is a better use of a slot than a draft is.
        return 0 if self._crowded else self.slots.available

    def reserve_drafts(self, state: RunningState, known: int, drafts: int) -> bool:
        if drafts > self.most_drafts():
            return False
        if reserved := super().reserve_drafts(state, known, drafts):
            self._states[state].reserve(drafts)
        return reserved

    def complete(self, step: ScheduledBatch, waiting: Collection[Sequence]) -> None:
        """Name the slots. Only now is it known which snapshots the waiting sequences want."""
        self._look_ahead(step, waiting)
        self._crowded = bool(waiting) and self.slots.available <= self._eighth + 1
        plan, row, spent = step.plan, 0, []
        for (sequence, state, *_), start, count in zip(
            step.seqs, plan.starts, plan.counts, strict=True
        ):
            states = self._states[state]
            assert states.position == start, "a recurrent state is valid at one position only"
            snapshots = self._snapshots(sequence, start, start + count)
            spent += states.plan(plan, row, count, state.drafts, snapshots)
            row += count
        for slot in spent:
            self.slots.release(slot)

    def rewind(self, state: RunningState, position: int) -> None:
        super().rewind(state, position)
        self._states[state].rewind(position)

    def commit(self, sequence: Sequence, state: RunningState, computed: int) -> None:
        super().commit(sequence, state, computed)
        trail = self._trails[state]
        for position, slot in self._states[state].take_saved(computed):
            column, offset = divmod(position, self._size)
            if offset and sequence.forks and sequence.partial_page:
                self.slots.publish(slot, sequence.partial_page, 0)
            elif not offset and column <= len(sequence.prefixes):
                trail.publish(slot, sequence.prefixes[column - 1], position)
                self._popular.offer(sequence.prefixes[column - 1])
            self.slots.release(slot)
        trail.advance(computed)

    def release(self, sequence: Sequence, state: RunningState) -> None:
        super().release(sequence, state)
        self._states.pop(state).release()
        del self._trails[state]

    def forget_forks(self, sequences: list[Sequence]) -> None:
        super().forget_forks(sequences)
        for sequence in sequences:
            if sequence.partial_page:
                self.slots.withdraw(sequence.partial_page)

    def reset_prefix_cache(self, waiting: Iterable[Sequence]) -> None:
        super().reset_prefix_cache(waiting)
        self._popular.clear()
        self.slots.withdraw_all()

    def slot_use(self) -> tuple[int, int]:
        slots = self.slots.size - len(self._popular) - self._eighth
        return slots - max(self.slots.available - self._eighth, 0), slots

    def _last_snapshot(self, sequence: Sequence, prefixes: list[Prefix], hits: list[int]) -> int:
        """The longest of these hits from whose end the sequence can resume."""
        reach = self._reach(sequence, hits[-1])
        return max((h for h in hits if 0 < h <= reach and prefixes[h - 1].states), default=0)

    def _reach(self, sequence: Sequence, pages: int) -> int:
        """The last column at whose start the sequence can resume, if it shares so many pages and
        their logprobs. The first token or logprob that it then lacks needs the logits before it.
        """
        lacking = len(sequence.tokens)
        if (first := sequence.logprobs_from) and pages * self._size < len(sequence.request.prompt):
            lacking = max(first, pages * self._size)
        return min(pages, (lacking - 1) // self._size)

    def _can_fork(self, sequence: Sequence, hit: int) -> bool:
        """Whether a beam can go on from the state and the pages that its parent left."""
        parent = sequence.partial_page
        if not (parent and parent.states and self.partial_pages.fits(sequence, hit)):
            return False
        shared = (page for pages in self._shared_pages(sequence, hit) for page in pages)
        unheld = sum(not self.pool.is_held(page) for page in shared)
        return self.pool.available >= unheld + 2 * len(self._groups)  # It borrows, and copies.

    def _resumed_from(self, sequence: Sequence, hit: int) -> tuple[int, Prefix | None]:
        """Where the sequence starts after a hit, and the prefix whose snapshot it starts from."""
        if self._can_fork(sequence, hit):
            return len(sequence.tokens) - 1, sequence.partial_page
        return hit * self._size, sequence.prefixes[hit - 1] if hit else None

    def _snapshots(self, sequence: Sequence, start: int, end: int) -> Iterator[int]:
        """The positions in `(start, end]` that should get a snapshot, the most useful first."""
        if sequence.forks and end == len(sequence.request.prompt):
            yield end
        first, last = start // self._size, end // self._size
        if first == last or not self._shares_pages(sequence):
            return
        # While slots are short, one that no request has asked for would not last until it is hit.
        guessing = not self._crowded
        for column, prefix in enumerate(sequence.prefixes[first:last], first + 1):
            wanted = prefix.wants_snapshot or column == last
            if wanted and not prefix.states and (guessing or prefix.demand):
                yield column * self._size
        if guessing and last > len(sequence.prefixes):  # A page of output has no prefix yet.
            yield last * self._size


class _Trail:
    """The snapshots that a running sequence leaves. One that no request has asked for gives way to
    the next, so a long answer takes no more slots than a short one.
    """

    def __init__(self, slots: PagePool, margin: int) -> None:
        self._slots = slots
        self._margin = margin
        self._left: deque[tuple[int, Prefix | None]] = deque()  # None for one that is to stay.

    def publish(self, slot: int, prefix: Prefix, position: int) -> None:
        self._left.append((position, None if prefix.wants_snapshot or prefix.states else prefix))
        self._slots.publish(slot, prefix, 0)
        prefix.wants_snapshot = False

    def advance(self, computed: int) -> None:
        """Withdraw the snapshots before the latest, once that is a few tokens back. An answer's
        last tokens often do not come back as they were: they are a stop string, or white space.
        """
        while len(self._left) > 1 and self._left[1][0] + self._margin <= computed:
            _, prefix = self._left.popleft()
            if prefix and not prefix.demand:
                self._slots.withdraw(prefix)


class _PopularSnapshots:
    """Holds the latest snapshots that several requests have wanted, such as a system prompt's.
    Each request leaves a few of its own, which would soon push them out.
    """

    def __init__(self, slots: PagePool, capacity: int) -> None:
        self._slots = slots
        self._capacity = capacity
        self._held: OrderedDict[int, None] = OrderedDict()  # Least recently hit first.

    def __len__(self) -> int:
        return len(self._held)

    def offer(self, prefix: Prefix) -> None:
        if (slot := prefix.states[0]) in self._held:
            self._held.move_to_end(slot)
        elif prefix.demand >= _POPULAR:
            self._held[self._slots.share(slot)] = None
            self.clear(leaving=self._capacity)

    def clear(self, leaving: int = 0) -> None:
        while len(self._held) > leaving:
            self._slots.release(self._held.popitem(last=False)[0])
