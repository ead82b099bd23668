"""Rotary frequencies that depend on a sequence's length: LongRoPE and dynamic NTK."""

import numpy as np

from octavo.core.step import Limits, RotaryRegimes, StepPlan
from octavo.layers.rotary import StepRotary
from octavo.models.model import Model
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.sequence_table import SequenceTable
from octavo.weights.repository import LoadError


def rotary_regimes(model: Model) -> RotaryRegimes:
    """How the model's frequencies follow a sequence's length. All its layers must agree."""
    found = {rotary.scaling.regimes for rotary in _rotaries(model)}
    if len(found) > 1:
        raise LoadError(
            "the model's kinds of layer follow a sequence's length in different ways; give them "
            "one rope_type and one original length in hf_overrides"
        )
    return found.pop() if found else RotaryRegimes()


class RotaryHook(StepHook):
    """Writes the cosines and sines of each token of a step."""

    def __init__(self, rotary: StepRotary, limits: Limits, table: SequenceTable) -> None:
        self._rotary = rotary
        self._admissions, self._device = table.admissions, table.tokens.device
        rotary.allocate(limits.max_step_tokens, self._device)

    @classmethod
    def of(cls, model: Model, limits: Limits, table: SequenceTable) -> list["RotaryHook"]:
        """A hook for each of the model's rotary tables that depends on length."""
        return [cls(rotary, limits, table) for rotary in _rotaries(model)]

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        counts, rotary = np.array(plan.counts), self._rotary
        first_rows = counts.cumsum() - counts
        positions = np.arange(counts.sum()) + np.repeat(plan.starts - first_rows, counts)
        least = np.repeat([self._admissions[i].rotary_length for i in plan.seq_indices], counts)
        lengths, rows = np.unique(np.maximum(positions + 1, least), return_inverse=True)
        frequencies = rotary.scaling.frequencies(rotary.spec.frequencies, lengths)[rows]
        rotary.write(*(upload(each, self._device, np.float32) for each in (positions, frequencies)))
        return {}


def _rotaries(model: Model) -> list[StepRotary]:
    return [module for module in model.modules() if isinstance(module, StepRotary)]
