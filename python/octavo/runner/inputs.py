"""From a plan to the model's input tensors."""

import numpy as np
import torch

from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Batch, Extent
from octavo.ops.memory import lazy_zeros
from octavo.runner.device import upload
from octavo.runner.slots import Slots


class Inputs:
    """Buffers of a fixed size at a fixed address, refilled for each step."""

    def __init__(self, limits: Limits, slots: Slots, device: torch.device) -> None:
        self._limits = limits
        self._slots = slots
        self._device = device
        tokens, sequences = limits.max_step_tokens, limits.max_sequences
        self._token_ids = lazy_zeros((tokens,), torch.int32, device)
        # Rows: index into `Slots.tokens`, position, then the cache slot in each group.
        self._by_token = lazy_zeros((2 + len(limits.groups), tokens), torch.int32, device)
        # Rows: query start, length, length of the source.
        self._by_sequence = lazy_zeros((3, sequences + 1), torch.int32, device)
        self._page_tables = lazy_zeros(slots.page_tables.shape, torch.int32, device)

    def batch(self, extent: Extent) -> Batch:
        """Views for any step within `extent`."""
        tokens = extent.tokens
        sequences = min(tokens, self._limits.max_sequences)
        _, positions, *cache_slots = self._by_token[:, :tokens]
        return Batch(
            extent=extent,
            token_ids=self._token_ids[:tokens],
            positions=positions,
            query_starts=self._by_sequence[0, : sequences + 1],
            lengths=self._by_sequence[1, :sequences],
            source_lengths=self._by_sequence[2, :sequences],
            cache_slots=cache_slots,
            page_tables=self._page_tables[:, :sequences].unbind(),
        )

    def fill(self, plan: StepPlan, padded: int) -> None:
        """Write a plan into the buffers, with padding up to `padded` tokens."""
        slots, starts, counts = np.array([plan.slots, plan.starts, plan.counts])
        ends, lengths = counts.cumsum(), starts + counts
        tokens, page_size = ends[-1], self._limits.page_size
        owners = slots.repeat(counts)
        positions = np.arange(tokens) + (lengths - ends).repeat(counts)
        columns, offsets = np.divmod(positions, page_size)
        pages = self._slots.page_tables[: len(self._limits.groups), owners, columns]
        cache_slots = pages * page_size + offsets

        by_token = np.zeros((len(self._by_token), padded), np.int32)
        by_token[0, :tokens] = owners * self._limits.max_length + positions
        by_token[1, :tokens] = positions
        by_token[2:, :tokens] = np.where(positions < self._slots.shared[owners], -1, cache_slots)
        by_token[2:, tokens:] = -1
        self._by_token[:, :padded] = upload(by_token, self._device)
        known = self._slots.tokens.view(-1)
        torch.index_select(known, 0, self._by_token[0, :padded], out=self._token_ids[:padded])

        by_sequence = np.zeros(self._by_sequence.shape, np.int32)
        by_sequence[0, 1:] = tokens
        by_sequence[0, 1 : len(slots)] = ends[:-1]
        by_sequence[1, : len(slots)] = lengths
        by_sequence[2, : len(slots)] = self._slots.source_lengths[slots]
        self._by_sequence.copy_(upload(by_sequence, self._device))

        width = self._limits.pages_for(by_sequence[1:].max())
        tables = self._slots.page_tables[:, slots, :width]
        self._page_tables[:, : len(slots), :width] = upload(tables, self._device)
