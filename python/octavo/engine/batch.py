"""The scheduler's record of one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

from octavo.core.step import StepPlan
from octavo.engine.grammars import SLOW_SECONDS
from octavo.engine.sequence import RunningState, Sequence


class StartedStep(NamedTuple):
    """What `DraftCosts` must know of a step when it is done."""

    time: float
    batch: int
    """How many sequences decode."""
    drafts: list[int]
    lag: int
    only_decodes: bool
    is_trial: bool


class ScheduledSeq(NamedTuple):
    """The work scheduled for one sequence in one step."""

    sequence: Sequence
    state: RunningState
    end: int
    """The position up to which the step computes, not counting drafts."""
    drafts: list[int]
    """The draft tokens, or none if the runner makes them."""


@dataclass
class ScheduledBatch:
    """A plan for the runner, and the sequences in it, kept until its result is committed."""

    budget: int
    """How many more tokens the step can take."""
    max_running: int
    """How many running sequences the step may take."""
    lockstep: bool
    """Whether a sequence's last token must have been committed before it goes on."""
    plan: StepPlan = field(default_factory=StepPlan)
    seqs: list[ScheduledSeq] = field(default_factory=list)
    parsing: float = 0.0
    """About how many seconds the step's commit will spend in slow grammars."""
    started: StartedStep | None = None
    """The drafter's note of the step, by which it times it."""

    def can_take(self, sequence: Sequence) -> bool:
        """Whether the sequence's grammar lets it into this step."""
        constraint = sequence.constraint
        if constraint is None:
            return True
        return constraint.ready and not (constraint.cost and self.parsing > SLOW_SECONDS)
