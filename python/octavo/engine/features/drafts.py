"""Speculation: how many tokens to draft for a sequence.

A draft is accepted when it equals the token that the model samples in its place. So nothing here
can change an answer; it only decides whether verifying one more draft is worth a row of the step.
"""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from octavo.core.speculation import Speculation
from octavo.core.step import Limits
from octavo.engine.cache.manager import CacheManager
from octavo.engine.features.ngrams import NgramLookup
from octavo.engine.sequence import RunningState, Sequence

_MEMORY = 0.75  # The weight that earlier drafts keep after each new one.
_FIRST_PAUSE, _LONGEST_PAUSE = 4, 64


@dataclass
class _Record:
    """How a sequence's recent drafts have fared. It starts out as if they had fared well."""

    ngrams: NgramLookup
    accepted: float = 2.0
    rejected: float = 0.125
    pause: int = _FIRST_PAUSE
    next_try: int = 0
    """The length at which to try a draft even though it is unlikely to pay."""


class Drafter:
    """The policy that chooses each sequence's number of drafts, and the counts of how they did."""

    def __init__(self, speculation: Speculation, limits: Limits) -> None:
        self._speculation = speculation
        self._draft_cost = limits.draft_cost
        self._max_running = speculation.disable_by_batch_size or limits.cheap_rows
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self.rounds = self.drafted = self.accepted = 0

    def is_active(self, running: int) -> bool:
        return running < self._max_running

    def draft(
        self, sequence: Sequence, state: RunningState, cache: CacheManager, most: int, running: int
    ) -> list[int]:
        """Set `state.drafts` and get their pages. Returns the tokens, if they are n-grams.

        No sequence is preempted for a draft.
        """
        # A proposer in the runner must have seen a step of the sequence.
        if not self.is_active(running) or (state.fresh and self._speculation.model):
            return []
        room = min(most, sequence.request.max_tokens - sequence.generated - 1)
        count, tokens = self._propose(sequence, running, room)
        if not cache.reserve_drafts(state, len(sequence.tokens), count):
            return []
        state.drafts = count
        return tokens

    def record(self, sequence: Sequence, state: RunningState, accepted: int) -> None:
        """Count the drafts that a step has verified, and learn from them."""
        drafted, state.drafts = state.drafts, 0
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted
        record = self._records[sequence]
        record.accepted = _MEMORY * record.accepted + accepted
        record.rejected = _MEMORY * record.rejected + (accepted < drafted)
        record.next_try = len(sequence.tokens) + (record.pause if accepted < drafted else 0)
        record.pause = _FIRST_PAUSE if accepted else min(2 * record.pause, _LONGEST_PAUSE)

    def _propose(self, sequence: Sequence, running: int, room: int) -> tuple[int, list[int]]:
        """How many tokens to draft, and which, unless the runner's proposer is to say."""
        by_model = self._speculation.model is not None
        # A callback would see tokens that never come, and a mask needs the draft before it.
        if sequence.request.sampling.processors or (by_model and sequence.constraint):
            return 0, []
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = _Record(NgramLookup(self._speculation.ngram_sizes))
        count = min(self._worthwhile(record, running), room)
        if not count and room and len(sequence.tokens) >= record.next_try:
            count = 1
        if by_model or not count:
            return count, []
        tokens = record.ngrams.propose(sequence.tokens, count)
        return len(tokens), tokens

    def _worthwhile(self, record: _Record, running: int) -> int:
        """Draft `j` saves a step with a chance of `rate ** j`, and costs a fraction of one."""
        rate = record.accepted / (record.accepted + record.rejected)
        cost = self._draft_cost + running / self._max_running
        most = self._speculation.num_speculative_tokens
        return sum(rate**j > cost for j in range(1, most + 1))
