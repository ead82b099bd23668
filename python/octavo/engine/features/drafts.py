"""Speculation: how many tokens to draft for each sequence.

A draft is accepted when it equals the token that the model samples in its place. So nothing here
can change an answer; it only weighs the chance of that against the draft's measured cost. Ranks get
the outcome in the plan, and so always agree on it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from octavo.core.speculation import Speculation
from octavo.core.step import Limits, StepPlan
from octavo.engine.batch import StartedStep
from octavo.engine.cache.manager import CacheManager
from octavo.engine.features.draft_costs import Clock, DraftCosts, Prices
from octavo.engine.features.ngrams import NgramLookup
from octavo.engine.sequence import RunningState, Sequence

# About how many drafts a rate remembers. N-grams come right in bursts, and a model steadily.
_NGRAM_MEMORY, _MODEL_MEMORY, _POOLED_MEMORY = 8, 20, 50
_MARGIN = 1.15  # By this factor the expected gain must exceed the cost: a rate is partly luck.
_REST = 8  # Steps until a draft model that does not pay is weighed again, which takes time too.


class _Acceptance:
    """The running share of drafts that are accepted, among those whose predecessors were."""

    def __init__(self, rate: float, memory: int) -> None:
        self.rate, self._count, self._memory = rate, memory // 2, memory

    def add(self, accepted: int, rejected: bool) -> None:
        for outcome in [1] * accepted + [0] * rejected:
            self._count = min(self._count + 1, self._memory)
            self.rate += (outcome - self.rate) / self._count


@dataclass
class _Record:
    """What is known of one sequence's drafts."""

    acceptance: _Acceptance
    ngrams: NgramLookup
    guess: tuple[int, int] | None = None
    """A position, and an n-gram's token for it that no step verifies. Time tells for nothing."""
    state: RunningState | None = None
    seen: int = 0
    """How many tokens the draft model has computed, if the sequence still runs as `state`."""


class _Candidate(NamedTuple):
    """A sequence that could have drafts in the next step."""

    sequence: Sequence
    rate: float
    most: int
    tokens: list[int]
    """The drafts, if they are n-grams."""
    lag: int
    """The tokens that a draft model must catch up on first."""


_Choice = dict[Sequence, tuple[_Candidate, int]]
"""The sequences that are to have drafts, and how many."""


class Drafter:
    """The policy that chooses each sequence's number of drafts, and the counts of how they did.

    For each step, the scheduler calls `choose`, `draft` for each sequence, and `start`. With the
    result it calls `record` for each sequence that had drafts, and `finish`.
    """

    def __init__(self, speculation: Speculation, limits: Limits, clock: Clock) -> None:
        self._speculation = speculation
        self._by_model = speculation.kind != "ngram"
        self._lags = limits.drafter_lags
        self._is_pipeline = limits.stages > 1
        self._costs = DraftCosts(limits, clock)
        self._records: WeakKeyDictionary[Sequence, _Record] = WeakKeyDictionary()
        self._pooled = _Acceptance(0.8, _POOLED_MEMORY)  # What a new sequence starts from.
        self._usual_length = 256.0  # Of an answer.
        self._chosen: _Choice = {}
        self._is_trial = False
        self._rest = 0
        self._lag = 0  # Of the step that is being planned.
        self.rounds = self.drafted = self.accepted = self._accepted_before = 0
        self.drafted_by_position = [0] * speculation.num_speculative_tokens
        self.accepted_by_position = [0] * speculation.num_speculative_tokens

    def choose(self, running: Mapping[Sequence, RunningState], cache: CacheManager) -> bool:
        """Decide on the next step's drafts. Returns whether it must wait for the last tokens."""
        self._chosen, self._is_trial, self._lag = {}, False, 0
        self._rest -= 1
        if self._rest > 0 or len(running) >= (
            self._speculation.disable_by_batch_size or float("inf")
        ):
            return False
        if not self._is_pipeline and any(state.drafts for state in running.values()):
            return True  # Or the others would go ahead in a step of their own.
        decoding = [
            (sequence, state)
            for sequence, state in running.items()
            if sequence.generated
            and state.computed >= len(sequence.tokens) - 1
            and not (state.pending and self._is_pipeline)
        ]
        batch = len(decoding)
        most = min(self._speculation.num_speculative_tokens, self._costs.most_drafts(batch))
        most = min(most, cache.most_drafts())
        candidates = [found for each in decoding if (found := self._candidate(*each, most))]
        if not candidates:
            return False
        prices = self._costs.prices(batch)
        chosen, speed_up = _worthwhile(candidates, batch, prices)
        saving = (1 - 1 / speed_up) / batch  # For each token still to come.
        patient = [
            c for c in candidates if c.lag * prices.lag <= saving * self._to_come(c.sequence)
        ]
        if chosen and len(patient) < len(candidates):
            chosen, _ = _worthwhile(patient, batch, prices)
        self._is_trial = not chosen
        self._chosen = chosen or self._trial(candidates, batch, prices)
        if self._by_model and not self._chosen:
            self._rest = _REST
        return bool(self._chosen)

    def draft(
        self, sequence: Sequence, state: RunningState, cache: CacheManager, most: int
    ) -> list[int]:
        """Set `state.drafts` and get their pages. Returns the tokens, if they are n-grams.

        No sequence is preempted for a draft.
        """
        if sequence not in self._chosen:
            return []
        candidate, count = self._chosen[sequence]
        count = min(count, most, cache.most_drafts())
        if not count or not cache.reserve_drafts(state, len(sequence.tokens), count):
            return []
        state.drafts, self._records[sequence].guess = count, None
        self._lag += candidate.lag
        return candidate.tokens[:count]

    def start(self, plan: StepPlan) -> StartedStep:
        batch = len(plan.sampled)
        only_decodes = not plan.admissions and sum(plan.counts) == batch + sum(plan.drafts)
        return self._costs.start(batch, plan.drafts, self._lag, only_decodes, self._is_trial)

    def record(self, sequence: Sequence, state: RunningState, accepted: int) -> None:
        """Count the drafts that a step has verified, and learn from them."""
        drafted, state.drafts = state.drafts, 0
        self.rounds += 1
        self.drafted += drafted
        self.accepted += accepted
        for position in range(drafted):
            self.drafted_by_position[position] += 1
            self.accepted_by_position[position] += position < accepted
        record = self._records[sequence]
        record.state, record.seen = state, len(sequence.tokens)
        self._learn(record, accepted, accepted < drafted)

    def finish(self, step: StartedStep) -> None:
        self._costs.finish(step, self.accepted - self._accepted_before)
        self._accepted_before = self.accepted

    def forget(self, sequence: Sequence) -> None:
        """Drop a sequence that has ended, and learn from its length."""
        if self._records.pop(sequence, None):
            self._usual_length += (sequence.generated - self._usual_length) / 4

    def _candidate(self, sequence: Sequence, state: RunningState, most: int) -> _Candidate | None:
        # A callback would see tokens that never come, and a mask needs the draft before it.
        if sequence.request.sampling.processors or (self._by_model and sequence.constraint):
            return None
        most = min(most, sequence.request.max_tokens - sequence.generated - 1)
        tokens = sequence.tokens
        # A proposer in the runner must have seen a step of the sequence.
        if most <= 0 or (self._by_model and state.fresh):
            return None
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = _Record(
                _Acceptance(self._pooled.rate, _MODEL_MEMORY if self._by_model else _NGRAM_MEMORY),
                NgramLookup(self._speculation.ngram_sizes),
            )
        if self._by_model:
            lag = len(tokens) - (record.seen if record.state is state else 0)
            return _Candidate(sequence, record.acceptance.rate, most, [], lag * self._lags)
        if record.guess and record.guess[0] < len(tokens):
            is_right = tokens[record.guess[0]] == record.guess[1]
            self._learn(record, is_right, not is_right)
        drafts = record.ngrams.propose(tokens, most)
        record.guess = (len(tokens), drafts[0]) if drafts else None
        return _Candidate(sequence, record.acceptance.rate, most, drafts, 0) if drafts else None

    def _trial(self, candidates: list[_Candidate], batch: int, prices: Prices) -> _Choice:
        """One draft each for a quarter of the batch, if the credit allows."""
        if not self._by_model:  # The rates of n-grams are known without, so only cost is in doubt.
            candidates = [each for each in candidates if each.rate > 0.5]
        tried = sorted(candidates, key=lambda each: each.lag)[: -(-batch // 4)]
        lag = sum(each.lag for each in tried)
        if not tried or not self._costs.affords_trial(prices.of([1] * len(tried), lag)):
            return {}
        return {each.sequence: (each, 1) for each in tried}

    def _to_come(self, sequence: Sequence) -> float:
        """A guess of how many more tokens the sequence gets."""
        generated = sequence.generated
        likely = max(self._usual_length - generated, generated)
        return min(likely, sequence.request.max_tokens - generated)

    def _learn(self, record: _Record, accepted: int, rejected: bool) -> None:
        record.acceptance.add(accepted, rejected)
        self._pooled.add(accepted, rejected)


def _worthwhile(candidates: list[_Candidate], batch: int, prices: Prices) -> tuple[_Choice, float]:
    """The drafts that give the most tokens for the time, and the speed-up expected of them.

    A sequence's draft number `depth` gains a token with a chance of `rate ** depth`. It is worth
    making if the time that it takes would yield less at the rate that the step has without it.
    """
    chosen: _Choice = {}
    tokens, time, depth = float(batch), 1 + prices.step, 1
    while True:
        worth = _MARGIN * tokens / time
        candidates = [
            c for c in candidates if c.most >= depth and c.rate**depth > worth * prices.draft
        ]
        gain = sum(each.rate**depth for each in candidates)
        cost = prices.depth + prices.draft * len(candidates)
        if gain <= worth * cost:
            break
        chosen |= {each.sequence: (each, depth) for each in candidates}
        tokens, time, depth = tokens + gain, time + cost, depth + 1
    pays = tokens / batch - 1 > _MARGIN * (time - 1)
    return (chosen, tokens / batch / time) if pays else ({}, 1.0)
