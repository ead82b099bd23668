"""Paging adapters into their slots, and telling the kernels which rows use which."""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.core.messages import Adapter
from octavo.core.options import LoraOptions
from octavo.core.step import Limits, StepPlan
from octavo.layers.lora import LoraLayer
from octavo.models.transforms.lora import AdapterReader
from octavo.ops.lora import Segments
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.weights.peft import LoraWeights
from octavo.weights.repository import LoadError


class LoraHook(StepHook):
    """Loads each admitted sequence's adapter, and sorts each step's rows by adapter."""

    def __init__(
        self,
        layers: list[LoraLayer],
        reader: AdapterReader,
        options: LoraOptions,
        limits: Limits,
        device: torch.device,
    ) -> None:
        self._layers = layers
        self._reader = reader
        self._device = device
        self._none = options.max_loras  # The adapter slot of a row that has no adapter.
        self._weights = lru_cache(options.max_cpu_loras or options.max_loras)(self._read)
        self._paged_in: dict[int, str] = {}
        self._by_sequence = np.full(limits.max_sequences, self._none)
        self._by_row = self._by_sequence[:0]
        sizes = limits.max_step_tokens, options.max_loras + 1
        self._segments = Segments(
            *(torch.zeros(n, dtype=torch.int32, device=device) for n in sizes)
        )
        for layer in layers:
            layer.segments = self._segments

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        errors = {}
        for admission in plan.admissions:
            self._by_sequence[admission.seq_index] = self._none
            if admission.adapter and admission.lora_index is not None:
                try:
                    self._page_in(admission.adapter, admission.lora_index)
                    self._by_sequence[admission.seq_index] = admission.lora_index
                except LoadError as error:
                    errors[admission.seq_index] = str(error)
        self._by_row = self._by_sequence[plan.seq_indices].repeat(plan.counts)
        self._group(self._by_row)
        return errors

    def before_logits(self, rows: list[int]) -> None:
        self._group(self._by_row[rows])

    def _group(self, by_row: NDArray[np.int_]) -> None:
        rows = by_row.argsort(kind="stable")
        starts = by_row[rows].searchsorted(np.arange(self._none + 1))
        self._segments.rows[: len(rows)] = upload(rows, self._device)
        self._segments.starts.copy_(upload(starts, self._device))

    def _page_in(self, adapter: Adapter, slot: int) -> None:
        if self._paged_in.get(slot) != adapter.digest:
            pairs = self._weights(adapter).pairs
            self._paged_in.pop(slot, None)  # Ctrl-C may leave it half written.
            for layer in self._layers:
                layer.write(slot, pairs)
            self._paged_in[slot] = adapter.digest

    def _read(self, adapter: Adapter) -> LoraWeights:
        weights = self._reader.read(adapter.path, adapter.revision)
        if weights.digest != adapter.digest:
            raise LoadError(f"the adapter {adapter.path} has changed on disk; load it again")
        return weights
