"""Which pages each sequence holds: prefix hits, growth, publishing and release."""

import sys
from collections import deque
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import islice, takewhile

from octavo.core.cache_spec import CacheSpec
from octavo.core.step import Limits, StepPlan
from octavo.engine.batch import ScheduledBatch
from octavo.engine.cache.encoder import EncoderCache
from octavo.engine.cache.partial_pages import PartialPageCache
from octavo.engine.cache.pool import PagePool
from octavo.engine.cache.watcher import CacheWatcher
from octavo.engine.prefixes import Claim, Prefix, PrefixIndex
from octavo.engine.sequence import RunningState, Sequence

_LOOKAHEAD = 8  # Waiting sequences that can tell a full step where they would resume.


class CacheManager:
    """The owner of the page pool and the prefix index. It gives pages to sequences, and shares
    those of common prefixes.
    """

    def __init__(self, limits: Limits, prefix_caching: bool) -> None:
        self._limits = limits
        self._groups = limits.token_groups
        self._size = limits.page_size
        self._prefix_caching = prefix_caching
        self.pool = PagePool(limits.pages)
        self.index = PrefixIndex(named=limits.offloading is not None)
        self.encoder = EncoderCache(limits, self.pool, self.index, self._namespace)
        self.partial_pages = PartialPageCache(self.pool, limits.page_size, len(self._groups))
        self._watcher = CacheWatcher()

    def watch(self, watcher: CacheWatcher) -> None:
        self._watcher, self.pool.on_removal = watcher, watcher.removed

    def pool_of(self, part: int) -> PagePool:
        """The pool for a part of a prefix: a cache group's number, or `STATE`."""
        return self.pool

    def longest_hit(self, sequence: Sequence, prefixes: list[Prefix]) -> int:
        """How many pages the sequence would hit if these were its prefixes."""
        return max(self._hits(sequence, prefixes))

    def parts_of_hit(self, sequence: Sequence, hit: int) -> Iterator[tuple[Prefix, int]]:
        """What a hit of so many pages needs of each prefix, from the first on."""
        return self._parts(sequence.prefixes[:hit], hit)

    def parts_beyond(self, sequence: Sequence, hit: int) -> Iterator[tuple[Prefix, int]]:
        """All that a longer hit than this one might need."""
        return self._parts(sequence.prefixes, hit + 1)

    def find_hit(self, sequence: Sequence) -> int | None:
        """How many of the sequence's leading pages are cached, or None if another is about to add
        to them: requests that arrive together compute their common prefix once.
        """
        if sequence.awaited and sequence.awaited.claim:
            return None
        prefixes = self._prefixes(sequence, len(sequence.tokens))
        hit = self.longest_hit(sequence, prefixes)
        coming = self._coming(sequence, prefixes[hit:])
        sequence.awaited = prefixes[hit + coming - 1] if coming else None
        return None if coming else hit

    def has_room(self, sequence: Sequence, hit: int) -> bool:
        """Whether all known tokens would fit. Starting on less would only end in preemption."""
        shared = [page for pages in self._shared_pages(sequence, hit) for page in pages]
        fresh = (self._limits.pages_for(len(sequence.tokens)) - hit) * len(self._groups)
        peak = min(len(shared) + fresh, self._limits.peak_pages(len(sequence.tokens)))
        peak += self.encoder.missing(sequence)
        return peak - sum(map(self.pool.is_held, shared)) <= self.pool.available

    def admit(self, sequence: Sequence, hit: int, seq_index: int) -> RunningState:
        """Share the pages of a hit, copy their logprobs, and claim the pages still to come."""
        self._copy_logprobs(sequence, hit)
        claim = Claim(sequence.num_top_logprobs)
        for prefix in sequence.prefixes[hit:]:
            prefix.claim = claim
        pages = [deque(map(self.pool.share, pages)) for pages in self._shared_pages(sequence, hit)]
        # The next token, and the next logprob, need the logits of the position before them.
        computed = min(hit * self._size, (sequence.logprobs_from or len(sequence.tokens)) - 1)
        return RunningState(seq_index, pages, hit, computed, published=hit, claim=claim)

    def fork(self, sequence: Sequence, state: RunningState, plan: StepPlan) -> None:
        """Have a beam that was just admitted go on from its parent's last token, if it can."""
        self.partial_pages.copy(sequence, state, plan)

    def rewind(self, state: RunningState, position: int) -> None:
        """Go back to `position`, where a draft was rejected. Call it before `commit`."""
        state.computed = position

    def grow(self, state: RunningState, tokens: int) -> bool:
        """Get pages for the first `tokens` tokens, or none if there are too few."""
        missing = self._limits.pages_for(tokens) - state.columns
        if missing * len(state.pages) > self.pool.available:
            return False
        if missing > 0:
            state.columns += missing
            for pages in state.pages:
                pages.extend(self.pool.allocate() for _ in range(missing))
        return True

    def most_drafts(self) -> int:
        """A bound on the drafts that a sequence could reserve now."""
        return sys.maxsize

    def reserve_drafts(self, state: RunningState, known: int, drafts: int) -> bool:
        """Get what it takes to verify `drafts` tokens after the `known` ones, or nothing."""
        return self.grow(state, known + drafts)

    def complete(self, step: ScheduledBatch, waiting: Collection[Sequence]) -> None:
        """Add to a plan whatever can be decided only once it has all its sequences."""

    def commit(self, sequence: Sequence, state: RunningState, computed: int) -> None:
        """Publish the pages that `computed` tokens fill, and free those behind a window."""
        if computed >= (state.published + 1) * self._size:
            self._publish(sequence, state, computed)
        if sequence.forks and computed == len(sequence.request.prompt):
            self.partial_pages.keep(sequence, state)
        for group, pages in zip(self._groups, state.pages, strict=True):
            keep = state.columns - group.first_needed(computed) // self._size
            while len(pages) > keep:
                self.pool.release(pages.popleft())

    def release(self, sequence: Sequence, state: RunningState) -> None:
        for prefix in sequence.prefixes[state.published :]:
            if prefix.claim is state.claim:
                prefix.claim = None
        if not sequence.forks:  # A beam stops after every token.
            self._watcher.released(sequence.prefixes[: state.published])
        # Last pages first: they are then evicted first, and what stays cached is still a prefix.
        for pages in state.borrowed, *state.pages, state.source_pages:
            while pages:
                self.pool.release(pages.pop())

    def forget_forks(self, sequences: list[Sequence]) -> None:
        """Free what these beams have left for their children."""
        self.partial_pages.forget(sequences)

    def reset_prefix_cache(self, waiting: Iterable[Sequence]) -> None:
        """Forget every cached page and logprob. No sequence may be running."""
        self.pool.withdraw_all()
        for sequence in waiting:  # Only these keep prefixes alive now.
            for prefix in sequence.prefixes:
                prefix.logprobs, prefix.num_top_logprobs = [], -1

    def slot_use(self) -> tuple[int, int]:
        """How many slots of recurrent state sequences hold, and how many they can get."""
        return 0, 0

    def _look_ahead(self, step: ScheduledBatch, waiting: Collection[Sequence]) -> None:
        if not step.budget:  # The scheduler has not looked at them, and the step may pass them by.
            for sequence in islice(waiting, _LOOKAHEAD):
                self.find_hit(sequence)

    def _namespace(self, sequence: Sequence) -> Hashable:
        """All that the sequence's pages depend on, other than tokens, their types and media."""
        request = sequence.request
        regime = self._limits.rotary.regime(sequence.rotary_length)
        # Without prefix caching, a request's samples still share its prompt, and only they do.
        if not self._prefix_caching:
            return sequence.family, regime
        digests = (each and each.digest for each in (request.adapter, request.source))
        return request.cache_salt, regime, *digests

    def _shares_pages(self, sequence: Sequence) -> bool:
        alone = len(sequence.request.seeds) == 1 and not sequence.forks
        return not sequence.request.no_chunking and (self._prefix_caching or not alone)

    def _prefixes(self, sequence: Sequence, tokens: int) -> list[Prefix]:
        """Extend the sequence's prefixes over the full pages among its first `tokens`.

        A page that holds a draft head's entries is also keyed by the token after it. A beam's
        is not, so only beams share it: their next token is not the one that the head was given.
        """
        request, prefixes = sequence.request, sequence.prefixes
        if not self._shares_pages(sequence):
            return prefixes
        namespace = self._namespace(sequence)
        width = self._size + (0 if sequence.forks else self._limits.lookahead)
        last = min(tokens - self._size, len(sequence.tokens) - width)
        for start in range(len(prefixes) * self._size, last + 1, self._size):
            page, parent = range(start, start + width), prefixes[-1] if prefixes else None
            # Later pages of an image inherit it from the one in which it begins.
            media = tuple(
                (m.digest, m.positions[0]) for m in request.media if m.positions[0] in page
            )
            content = sequence.tokens[start : page.stop]
            types = tuple(request.token_types[start : page.stop]) if request.token_types else ()
            prefixes.append(self.index.get((namespace, media, types), parent, content))
        return prefixes

    def _hits(self, sequence: Sequence, prefixes: list[Prefix]) -> Iterator[int]:
        """Each number of leading pages after which all groups have what they need, from 0 up."""
        groups = self._groups
        first_wanted = (sequence.logprobs_from or len(sequence.tokens)) // self._size
        unbroken_from = [0] * len(groups)
        yield 0
        for column, prefix in enumerate(prefixes):
            if column >= first_wanted and prefix.num_top_logprobs < sequence.num_top_logprobs:
                break
            for g in range(len(groups)):
                if g not in prefix.pages:
                    unbroken_from[g] = column + 1
            needed = (self._first_column(group, column + 1) for group in groups)
            if all(have <= need for have, need in zip(unbroken_from, needed, strict=True)):
                yield column + 1

    def _coming(self, sequence: Sequence, prefixes: list[Prefix]) -> int:
        """How many of these prefixes, from the first on, running sequences are about to compute."""

        def is_claimed(prefix: Prefix) -> bool:
            claim = prefix.claim
            return claim is not None and claim.num_top_logprobs >= sequence.num_top_logprobs

        return len(list(takewhile(is_claimed, prefixes)))

    def _copy_logprobs(self, sequence: Sequence, pages: int) -> None:
        while (first := sequence.logprobs_from) is not None and first < pages * self._size:
            column, offset = divmod(first, self._size)
            left = len(sequence.request.prompt) - first
            sequence.prompt_logprobs += sequence.prefixes[column].logprobs[offset : offset + left]

    def _first_column(self, group: CacheSpec, hit: int) -> int:
        """The oldest page that a group needs after a hit, whose last token may be recomputed."""
        if not group.shared:
            return sys.maxsize
        return group.first_needed(hit * self._size - 1) // self._size

    def _parts(self, prefixes: list[Prefix], hit: int) -> Iterator[tuple[Prefix, int]]:
        """Each prefix with each group, but for what lies behind its window after a hit."""
        firsts = [self._first_column(group, hit) for group in self._groups]
        for column, prefix in enumerate(prefixes):
            yield from ((prefix, g) for g, first in enumerate(firsts) if column >= first)

    def _shared_pages(self, sequence: Sequence, hit: int) -> Iterator[list[int]]:
        for g, group in enumerate(self._groups):
            yield [p.pages[g] for p in sequence.prefixes[self._first_column(group, hit) : hit]]

    def _publish(self, sequence: Sequence, state: RunningState, computed: int) -> None:
        full = computed // self._size
        prefixes = self._prefixes(sequence, computed)[state.published : full]
        for column, prefix in enumerate(prefixes, state.published):
            for group, pages in enumerate(state.pages):
                if self._groups[group].shared:
                    self.pool.publish(pages[column - state.columns], prefix, group)
            logprobs = sequence.prompt_logprobs[column * self._size : (column + 1) * self._size]
            if len(logprobs) == self._size and sequence.num_top_logprobs > prefix.num_top_logprobs:
                prefix.logprobs, prefix.num_top_logprobs = logprobs, sequence.num_top_logprobs
            if prefix.claim is state.claim:
                prefix.claim = None
        state.published = full
        self._watcher.published(prefixes)
