"""Rotary angles that a token's place alone does not give: LongRoPE, dynamic NTK and M-RoPE."""

import numpy as np

from octavo.core.step import Limits, RotaryRegimes, StepPlan
from octavo.layers.rotary import StepRotary, on_axes
from octavo.models.model import Model
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.sequence_table import SequenceTable
from octavo.weights.repository import LoadError


def rotary_regimes(model: Model) -> RotaryRegimes:
    """How the model's frequencies follow a sequence's length. All its layers must agree."""
    found = {rotary.scaling.regimes for rotary in _rotaries(model) if rotary.scaling}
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
        self._frequencies = upload(rotary.spec.frequencies, self._device, np.float32)
        self._axes = np.array(rotary.spec.axes)
        rotary.allocate(limits.max_step_tokens, self._device)

    @classmethod
    def of(cls, model: Model, limits: Limits, table: SequenceTable) -> list["RotaryHook"]:
        """A hook for each of the model's rotary tables that is written for each step."""
        return [cls(rotary, limits, table) for rotary in _rotaries(model)]

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        counts, rotary, frequencies = np.array(plan.counts), self._rotary, self._frequencies
        first_rows = counts.cumsum() - counts
        places = np.arange(counts.sum()) + np.repeat(plan.starts - first_rows, counts)
        admissions = [self._admissions[i] for i in plan.seq_indices]
        if rotary.scaling:
            least = np.repeat([each.rotary_length for each in admissions], counts)
            lengths, rows = np.unique(np.maximum(places + 1, least), return_inverse=True)
            scaled = rotary.scaling.frequencies(rotary.spec.frequencies, lengths)[rows]
            frequencies = upload(scaled, self._device, np.float32)
        positions = places[:, None]
        if rotary.spec.axes and any(each.grids for each in admissions):
            runs = zip(np.split(places, first_rows[1:]), admissions, strict=True)
            positions = np.vstack([on_axes(run, each.grids) for run, each in runs])
            positions = positions.take(self._axes, axis=1)
        rotary.write(upload(positions, self._device, np.float32), frequencies)
        return {}


def _rotaries(model: Model) -> list[StepRotary]:
    return [module for module in model.modules() if isinstance(module, StepRotary)]
