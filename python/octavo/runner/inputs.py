"""From a plan to the model's input tensors."""

import numpy as np
import torch

from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Batch, Extent
from octavo.ops.memory import lazy_zeros
from octavo.runner.device import Mirrored
from octavo.runner.slots import Slots


class Inputs:
    """Buffers of a fixed size at a fixed address, refilled for each step."""

    def __init__(self, limits: Limits, slots: Slots, device: torch.device) -> None:
        self._limits = limits
        self._slots = slots
        self._known = slots.tokens.view(-1)
        tokens, sequences = limits.max_step_tokens, limits.max_sequences
        self._token_ids = lazy_zeros((tokens,), torch.int32, device)
        # Rows: index into `Slots.tokens`, position, then the cache slot in each group.
        self._by_token = Mirrored((2 + len(limits.groups), tokens), device)
        # Rows: query start, length, length of the source.
        self._by_sequence = Mirrored((3, sequences + 1), device)
        self._page_tables = Mirrored(slots.page_tables.shape, device)

    def batch(self, extent: Extent) -> Batch:
        """Views for any step within `extent`."""
        tokens = extent.tokens
        sequences = min(tokens, self._limits.max_sequences)
        _, positions, *cache_slots = self._by_token.tensor[:, :tokens]
        query_starts, lengths, source_lengths = self._by_sequence.tensor
        return Batch(
            extent=extent,
            token_ids=self._token_ids[:tokens],
            positions=positions,
            query_starts=query_starts[: sequences + 1],
            lengths=lengths[:sequences],
            source_lengths=source_lengths[:sequences],
            cache_slots=cache_slots,
            page_tables=self._page_tables.tensor[:, :sequences].unbind(),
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

        by_token = self._by_token.host
        by_token[0, :tokens] = owners * self._limits.max_length + positions
        by_token[1, :tokens] = positions
        by_token[2:, :tokens] = np.where(positions < self._slots.shared[owners], -1, cache_slots)
        by_token[:2, tokens:padded], by_token[2:, tokens:padded] = 0, -1
        self._by_token.send(np.s_[:, :padded])
        places = self._by_token.tensor[0, :padded]
        torch.index_select(self._known, 0, places, out=self._token_ids[:padded])

        by_sequence, count = self._by_sequence.host, len(slots)
        by_sequence[0, 1:count], by_sequence[0, count:] = ends[:-1], tokens
        by_sequence[1:, :count] = lengths, self._slots.source_lengths[slots]
        by_sequence[1:, count:] = 0
        self._by_sequence.send()

        used = np.s_[:, :count, : self._limits.pages_for(by_sequence[1:].max())]
        self._page_tables.host[used] = self._slots.page_tables[:, slots, used[2]]
        self._page_tables.send(used)
