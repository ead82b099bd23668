"""Encoding a request's encoder input into its cross-attention pages."""

import numpy as np
import torch

from octavo.core.step import Limits, StepPlan
from octavo.models.model import InputEncoder, Model
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.sequence_table import SequenceTable


class EncoderHook(StepHook):
    """Runs the encoder for each admitted sequence whose cross-attention pages are blank."""

    def __init__(
        self, model: Model, limits: Limits, table: SequenceTable, device: torch.device
    ) -> None:
        self._model = model
        self._page_size = limits.page_size
        self._table = table
        self._device = device

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        for admission in plan.admissions:
            if source := admission.source:
                columns, offsets = np.divmod(np.arange(source.length), self._page_size)
                pages = self._table.page_tables[:, admission.seq_index, columns]
                slot_mapping = upload(pages * self._page_size + offsets, self._device)
                self._model.write_source(source.data, slot_mapping)
        return {}

    def profile_run(self) -> None:
        for encoder in self._model.modules():
            if isinstance(encoder, InputEncoder):
                encoder.encode(encoder.largest_input())
