"""Bringing a waiting sequence's prefix back from the lower tiers.

The sequence keeps its place in the queue, and others pass it, while the ranks first find and then
load what the device lacks. A load claims its prefixes, as a running sequence does, so that others
with the same prefix wait for it too. What it has loaded is published, and is then an ordinary hit.
"""

import time
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from octavo.core.step import Limits
from octavo.core.transfers import STATE, CancelLoads, Entry, Find, Load, Name, Tier
from octavo.engine.cache.manager import CacheManager
from octavo.engine.cache.pool import PagePool
from octavo.engine.offload.costs import Costs
from octavo.engine.offload.link import Job, Link
from octavo.engine.prefixes import Claim, Prefix
from octavo.engine.sequence import Sequence

_PLAN_SECONDS = 0.003  # How long a plan waits for answers, so that a miss need not lose a step.
_FIND_SECONDS = 2.0
_LOAD_SECONDS = 10.0  # The least that a load is given.
_MOST_JOBS = 6  # For one admission. What is loaded may be evicted again before it is used.


@dataclass
class Tokens:
    """Totals of prompt tokens that the device's cache lacked."""

    sought: int = 0
    loaded: int = 0
    skipped: int = 0
    """A tier had them, and computing was faster."""


@dataclass
class _Search:
    """What is known of the entries that a waiting sequence lacks."""

    tiers: dict[Name, Tier] = field(default_factory=dict)
    asked: tuple[Job, list[Name]] | None = None
    jobs: int = 0


class _Loading(NamedTuple):
    job: Job
    search: _Search
    targets: list[tuple[Prefix, Entry]]
    held: list[tuple[PagePool, int]]
    """The targets, and what the device already has of the same hit, from the first page on."""
    claim: Claim
    claimed: list[Prefix]
    sizes: Counter[Tier]
    tokens: int


class Restorer:
    """Finds and loads prefixes for one cache."""

    def __init__(
        self, cache: CacheManager, limits: Limits, link: Link, costs: Costs, tokens: Tokens
    ) -> None:
        assert limits.offloading
        self._cache = cache
        self._link = link
        self._costs = costs
        self._tokens = tokens
        self._page_size = limits.page_size
        self._entry_bytes = limits.offloading.entry_bytes
        self._unbroken = limits.full_groups
        self._searches: WeakKeyDictionary[Sequence, _Search] = WeakKeyDictionary()
        self._loads: deque[_Loading] = deque()  # A rank runs them in this order.
        self._overdue: Job | None = None
        self._patience = _PLAN_SECONDS

    def poll(self) -> None:
        """Publish what has been loaded, and give up on a tier that hangs. Call it before a plan."""
        self._patience = _PLAN_SECONDS
        self._link.receive()
        while self._loads and self._loads[0].job.done:
            load = self._loads.popleft()
            self._finish(load, load.job.tiers)
            if all(load.job.tiers):
                self._tokens.loaded += load.tokens
                self._costs.loaded(load.sizes, max(each.seconds for each in load.job.outcomes))
            if self._loads:
                self._loads[0].job.started = time.monotonic()
        if self._loads:
            load = self._loads[0]
            unmeasured = 6 * _LOAD_SECONDS
            if load.job.age > max(_LOAD_SECONDS, self._costs.computing(load.tokens) or unmeasured):
                self._costs.loaded(load.sizes, load.job.age)
                self.cancel()

    def cancel(self) -> None:
        """Give up every load. Their sequences compute instead."""
        if self._loads:
            self._link.queue(CancelLoads())
        while self._loads:
            load = self._loads.popleft()
            self._finish(load, [Tier.ABSENT] * len(load.targets))

    def forget(self) -> None:
        """Forget what has been found, since the tiers are being cleared."""
        self._searches.clear()

    def delays(self, sequence: Sequence, hit: int) -> bool:
        """Whether a sequence that could start after `hit` pages should wait for a longer hit."""
        if hit < len(sequence.prefixes) and not sequence.partial_page:
            search = self._searches.setdefault(sequence, _Search())
            if self._find(sequence, hit, search) or self._load(sequence, hit, search):
                return True
        self._searches.pop(sequence, None)
        return False

    def _find(self, sequence: Sequence, hit: int, search: _Search) -> bool:
        """Learn where the entries are that could lengthen the hit. True until that is known."""
        if not search.asked:
            lacking = _lacking(self._cache.parts_beyond(sequence, hit))
            names = [name for name in lacking if name not in search.tiers]
            hung = self._overdue is not None and not self._overdue.done
            if not names or hung or search.jobs >= _MOST_JOBS:
                return False
            if not search.jobs:
                self._tokens.sought += (len(sequence.prefixes) - hit) * self._page_size
            job = self._link.start(lambda job: Find(job, names, self._unbroken))
            search.asked, search.jobs = (job, names), search.jobs + 1
            self._link.wait(job, self._patience)
            self._patience -= job.age
        job, names = search.asked
        if job.done:
            search.asked = None
            search.tiers.update(zip(names, map(Tier, job.tiers), strict=True))
            return self._find(sequence, hit, search)  # The device may have lost more meanwhile.
        if job.age > _FIND_SECONDS:
            self._overdue = job
        return job is not self._overdue

    def _load(self, sequence: Sequence, hit: int, search: _Search) -> bool:
        """Start loading the longest hit that the tiers allow, if that pays and there is room."""
        cache, tiers = self._cache, search.tiers
        if search.jobs >= _MOST_JOBS or not any(tiers.values()):
            return False
        longer = cache.longest_hit(sequence, [self._as_loaded(p, tiers) for p in sequence.prefixes])
        if longer <= hit:
            return False
        parts = list(cache.parts_of_hit(sequence, longer))
        tokens, sizes = (longer - hit) * self._page_size, Counter[Tier]()
        for name in _lacking(parts):
            sizes[tiers[name]] += self._entry_bytes[name[1]]
        if not self._costs.should_load(tokens, sizes):
            self._tokens.skipped += tokens
            return False
        if not self._has_room(parts):
            return False

        self._link.send()  # So that the evictions left in the queue are this load's own.
        places = self._hold(parts)
        entries = [
            (prefix, Entry(prefix.digest, part, place))
            for (prefix, part), place in zip(parts, places, strict=True)
            if prefix.place_of(part) is None
        ]
        evicted = self._link.take_evictions()
        job = self._link.start(lambda job: Load(job, [entry for _, entry in entries], evicted))
        claim, claimed = Claim(sequence.num_top_logprobs), sequence.prefixes[hit:longer]
        for prefix in claimed:
            prefix.claim = prefix.claim or claim
        held = [(cache.pool_of(part), at) for (_, part), at in zip(parts, places, strict=True)]
        self._loads.append(_Loading(job, search, entries, held, claim, claimed, sizes, tokens))
        sequence.awaited, search.jobs = claimed[-1], search.jobs + 1
        return True

    def _as_loaded(self, prefix: Prefix, tiers: dict[Name, Tier]) -> Prefix:
        """A stand-in for the prefix, which also has the parts that a lower tier has."""
        found = {part: 0 for part in self._entry_bytes if tiers.get((prefix.digest, part))}
        states = prefix.states or ({0: found[STATE]} if STATE in found else {})
        return replace(prefix, pages=found | prefix.pages, states=states)

    def _has_room(self, parts: list[tuple[Prefix, int]]) -> bool:
        places = ((self._cache.pool_of(part), prefix.place_of(part)) for prefix, part in parts)
        needed = Counter(pool for pool, at in places if at is None or not pool.is_held(at))
        return all(count <= pool.available for pool, count in needed.items())

    def _hold(self, parts: list[tuple[Prefix, int]]) -> list[int]:
        """Hold a place for each part: first those that are cached, or they might be evicted."""
        places = [(self._cache.pool_of(part), prefix.place_of(part)) for prefix, part in parts]
        for pool, place in places:
            if place is not None:
                pool.share(place)
        return [pool.allocate() if place is None else place for pool, place in places]

    def _finish(self, load: _Loading, tiers: list[int]) -> None:
        for (prefix, entry), tier in zip(load.targets, tiers, strict=True):
            if tier:
                self._cache.pool_of(entry.part).publish(entry.place, prefix, max(entry.part, 0))
            else:
                load.search.tiers[entry.name] = Tier.ABSENT
        for pool, place in reversed(load.held):  # Last pages first, as a sequence releases them.
            pool.release(place)
        for prefix in load.claimed:
            if prefix.claim is load.claim:
                prefix.claim = None


def _lacking(parts: Iterable[tuple[Prefix, int]]) -> list[Name]:
    """The names of the parts that the device does not have."""
    return [(prefix.digest, part) for prefix, part in parts if prefix.place_of(part) is None]
