"""The interface between the runner and a model that drafts tokens."""

from typing import Protocol

from torch import Tensor

from octavo.core.step import Limits, StepPlan
from octavo.runner.hooks.base import StepHook
from octavo.runner.model_instance import ModelInstance
from octavo.runner.sequence_table import SequenceTable


class Proposer(Protocol):
    """A model that drafts tokens between one step's sampling and the next step's forward pass.

    Its work has two halves. `observe` runs as soon as a step has sampled, and `propose` once the
    scheduler has seen the result. So a token is never held back while drafts are made, and none are
    made for a sequence that has ended or whose drafts keep being rejected.
    """

    instance: ModelInstance
    """The runner loads its weights and allocates its cache along with the main model's."""
    slots_per_sequence: int
    """How many recurrent states it keeps for each running sequence."""
    shares_pages: bool
    """Whether its cache is as complete as the main model's, and so is offloaded along with that."""

    def described(self, limits: Limits, weight_bytes: int) -> Limits:
        """The limits, with what a scheduler must know of it beside a model of that size."""

    def connect(self, limits: Limits, table: SequenceTable, hooks: list[StepHook]) -> None:
        """Allocate the buffers that its steps read. `hooks` are the main model's."""

    def observe(self, plan: StepPlan, hidden: Tensor) -> None:
        """Take in a step: `hidden` has the main model's final state for each of the plan's tokens,
        until the next step overwrites it, and the table has the tokens that were sampled.
        """

    def propose(self, plan: StepPlan) -> None:
        """Write the drafts that `plan.drafts` asks for into the table. Only a sequence that has
        been observed since its admission is asked for any.
        """
