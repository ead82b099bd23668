"""Giving a model like BERT the type of each token of a step."""

import numpy as np
import torch

from octavo.core.step import Limits, StepPlan
from octavo.layers.token_types import TypedPositions
from octavo.models.model import Model
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.sequence_table import SequenceTable


class TokenTypeHook(StepHook):
    """Writes the rows that `TypedPositions` looks up. A request without types has type 0."""

    def __init__(self, layer: TypedPositions, limits: Limits, table: SequenceTable) -> None:
        self._layer = layer
        self._admissions, self._device = table.admissions, table.tokens.device
        layer.rows = torch.zeros(limits.max_step_tokens, dtype=torch.int32, device=self._device)

    @classmethod
    def of(cls, model: Model, limits: Limits, table: SequenceTable) -> list["TokenTypeHook"]:
        """One hook if this rank's part of the model has token types, or else none."""
        layers = (layer for layer in model.layers() if isinstance(layer, TypedPositions))
        return [cls(layer, limits, table) for layer in layers]

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        rows = []
        for seq_index, start, count in zip(plan.seq_indices, plan.starts, plan.counts, strict=True):
            rows.append(np.arange(start, start + count))
            if types := self._admissions[seq_index].token_types:
                rows[-1] += np.multiply(types[start : start + count], self._layer.length)
        self._layer.rows[: sum(plan.counts)] = upload(np.concatenate(rows), self._device)
        return {}
