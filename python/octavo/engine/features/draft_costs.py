"""What drafts cost, measured while the engine runs.

Costs are in plain steps: those in which the same number of sequences decode without drafts. A rough
model says how the cost grows with the drafts, and the clock says by what factor the model is wrong.
Only steps that lie close together are compared, so the machine's speed may drift.
"""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from octavo.core.step import Limits
from octavo.engine.batch import StartedStep

Clock = Callable[[], float]

_OVERHEAD = 0.05  # Of any step with drafts. For one thing, the next cannot be planned meanwhile.
_NEAR = 4  # A step is compared with the plain ones among so many before it.
_LONGEST_RUN = 64  # Of steps with drafts, before a plain one is timed again.
_ALLOWANCE, _FIRST_CREDIT = 0.01, 4.0  # For trials: of each step, and to begin with.


class Prices(NamedTuple):
    """The cost of each part of drafting."""

    step: float
    """Having any drafts in a step."""
    depth: float
    """A pass of the draft model, which adds a draft to any number of sequences."""
    draft: float
    """Making and verifying one draft."""
    lag: float
    """A token that the draft model must catch up on."""

    def of(self, drafts: list[int], lag: int = 0) -> float:
        """The cost of a step's drafts, given how many each sequence has."""
        return self.step + self.depth * max(drafts) + self.draft * sum(drafts) + self.lag * lag


class _Factor:
    """Measured over modelled cost: a median of recent steps, in which large costs count most."""

    def __init__(self, guess: float = 1.0) -> None:
        self.value = guess
        self.samples: deque[tuple[float, float]] = deque(maxlen=9)

    @property
    def is_measured(self) -> bool:
        return len(self.samples) > 2

    def add(self, measured: float, modelled: float) -> None:
        if not self.samples:  # The first drafts also pay for a graph, so one step decides nothing.
            self.samples.append((self.value, 1.5 * modelled))
        self.samples.append((max(measured / modelled, 0.05), modelled))
        factors, weights = zip(*sorted(self.samples), strict=True)
        half = sum(weights) / 2
        self.value = next(f for f, w in zip(factors, accumulate(weights), strict=True) if w >= half)


@dataclass
class _BatchSize:
    """What is known of the batch sizes within one power of two."""

    factor: _Factor
    longest_run: int = 2
    """How many steps may have drafts before a plain one is timed again."""


class DraftCosts:
    """The prices of drafting at each batch size, and the credit for trials.

    A trial is drafting that is not expected to pay, to see whether that still holds. Trials may
    lose a hundredth of all steps, and the tokens that they win go back to their credit.
    """

    def __init__(self, limits: Limits, clock: Clock) -> None:
        self._cheap_rows, self._draft_cost = limits.cheap_rows, limits.draft_cost
        self._clock = clock
        # Where a step's size moves an answer's last bits, the clock would make two runs differ.
        self._measures = limits.batch_invariant and not limits.lockstep
        self._sizes: dict[int, _BatchSize] = {}
        self._last_factor, self._lag_factor = _Factor(), _Factor()
        self._recent: deque[tuple[int, float]] = deque(maxlen=_NEAR)
        """The last steps: the batch size if the step was plain, or else 0, and its seconds."""
        self._run = 0  # Steps with drafts since the last plain one.
        self._last_end = float("-inf")
        self._credit = self._most_credit = _FIRST_CREDIT

    def prices(self, batch: int) -> Prices:
        return self._modelled(batch, self._size(batch).factor.value, self._lag_factor.value)

    def most_drafts(self, batch: int) -> int:
        """For a sequence in the next step: none if a plain one is due, and few until measured."""
        size = self._size(batch)
        if not self._measures:
            return sys.maxsize
        if self._run >= size.longest_run:
            return 0
        is_new = size.longest_run <= _NEAR and not self._last_factor.is_measured
        return 1 if is_new else sys.maxsize

    def affords_trial(self, price: float) -> bool:
        """Whether the credit covers a trial. If not, it may grow until it does."""
        self._most_credit = max(price, _FIRST_CREDIT)
        return price <= self._credit

    def start(
        self, batch: int, drafts: list[int], lag: int, only_decodes: bool, is_trial: bool
    ) -> StartedStep:
        return StartedStep(self._clock(), batch, drafts, lag, only_decodes, is_trial)

    def finish(self, step: StartedStep, accepted: int) -> None:
        """Learn from a step, in which so many drafts were accepted. Steps finish in order."""
        now, size, has_drafts = self._clock(), self._size(step.batch), any(step.drafts)
        # A step that was queued behind another began when that one ended.
        seconds, self._last_end = now - max(step.time, self._last_end), now
        if has_drafts:
            self._run += step.only_decodes
            cost = self._cost(step, seconds)
            self._credit += accepted / step.batch - cost if step.is_trial else 0
        elif step.only_decodes:
            if self._run >= size.longest_run:
                size.longest_run = min(2 * size.longest_run, _LONGEST_RUN)
            self._run = 0
        else:  # While prompts keep coming, no step is plain. Drafts need not wait for one.
            self._run = min(self._run, size.longest_run - 1)
        self._recent.append((step.batch if step.only_decodes and not has_drafts else 0, seconds))
        self._credit = min(self._credit + _ALLOWANCE, self._most_credit)

    def _cost(self, step: StartedStep, seconds: float) -> float:
        """What the step's drafts cost. If a plain step is near enough to tell, prices follow."""
        expected = self.prices(step.batch).of(step.drafts, step.lag)
        # Other work on the machine only ever adds time, so the shortest is the truest.
        plain = min((each for batch, each in self._recent if batch == step.batch), default=0)
        if not (plain and step.only_decodes and self._measures):
            return expected
        cost, modelled, size = (
            seconds / plain - 1,
            self._modelled(step.batch),
            self._size(step.batch),
        )
        drafting, catching_up = modelled.of(step.drafts), modelled.lag * step.lag
        if catching_up > drafting:
            self._lag_factor.add(cost - size.factor.value * drafting, catching_up)
        else:
            size.factor.add(cost - self._lag_factor.value * catching_up, drafting)
            if size.factor.is_measured:
                self._last_factor = size.factor
        if cost > 2 * expected + 0.5:  # Something may have changed: look again soon.
            size.longest_run = _NEAR
        return max(cost, 0)

    def _size(self, batch: int) -> _BatchSize:
        if (power := batch.bit_length()) not in self._sizes:
            self._sizes[power] = _BatchSize(_Factor(self._last_factor.value))
        return self._sizes[power]

    def _modelled(self, batch: int, factor: float = 1, lag_factor: float = 1) -> Prices:
        """A pass costs as much as `cheap_rows` rows, for reading the weights, and then its own."""
        row = 1 / (self._cheap_rows + batch)
        drafted_row = self._draft_cost * row
        return Prices(
            step=factor * _OVERHEAD,
            depth=factor * drafted_row * self._cheap_rows,
            draft=factor * (row + drafted_row),
            lag=lag_factor * drafted_row,
        )
