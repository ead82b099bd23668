"""From a plan to the model's input tensors."""

import numpy as np
import torch

from octavo import ops
from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Batch, Extent
from octavo.ops.prefill import Chunk, long_chunks
from octavo.ops.runtime.native import _C
from octavo.runner.device import Mirrored
from octavo.runner.sequence_table import SequenceTable


class InputBuffers:
    """The model's inputs, in buffers of a fixed size at a fixed address, refilled for each step.

    `csrc/cpu/layout.h` says what their rows hold.
    """

    def __init__(self, limits: Limits, table: SequenceTable, device: torch.device) -> None:
        self._limits = limits
        self._table = table
        self._on_gpu = ops.is_gpu(device)
        self._by_token = Mirrored((2 + len(limits.token_groups), limits.max_step_tokens), device)
        self._by_sequence = Mirrored((3, len(table.shared) + 1), device)
        self._page_tables = Mirrored(table.page_tables.shape, device)
        self._state_sources = Mirrored([limits.max_sequences], device)
        self._state_targets = Mirrored([limits.max_step_tokens], device)
        self._last_keys = Mirrored([limits.max_step_tokens], device)
        self._chunks: list[Chunk] = []
        self._span_rows = 0  # No row from this one on has a last key.
        self.num_tokens = self._by_sequence.tensor[0, -1:]
        """The step's tokens, without the padding."""
        ids = self._by_token.tensor[0]
        self._token_ids = torch.zeros_like(ids) if self._on_gpu else ids
        self._layout = _C.Layout(
            None if self._on_gpu else table.tokens,
            *map(torch.from_numpy, (table.page_tables, table.shared, table.source_lengths)),
            *(each.host for each in (self._by_token, self._by_sequence, self._page_tables)),
            limits.page_size,
            limits.max_length,
        )

    def batch(self, extent: Extent) -> Batch:
        """Views for any step within `extent`."""
        tokens = extent.tokens
        sequences = min(tokens, self._limits.max_sequences)
        _, positions, *slot_mapping = self._by_token.tensor[:, :tokens]
        query_starts, lengths, source_lengths = self._by_sequence.tensor
        return Batch(
            extent=extent,
            token_ids=self._token_ids[:tokens],
            positions=positions,
            query_starts=query_starts[: sequences + 1],
            lengths=lengths[:sequences],
            source_lengths=source_lengths[:sequences],
            slot_mapping=slot_mapping,
            page_tables=self._page_tables.tensor[:, :sequences].unbind(),
            state_sources=self._state_sources.tensor[:sequences],
            state_targets=self._state_targets.tensor[:tokens],
            last_keys=self._last_keys.tensor[:tokens] if self._limits.longest_span else None,
            chunks=self._chunks,
        )

    def fill(self, plan: StepPlan, padded: int) -> None:
        """Write a plan into the buffers, with padding up to `padded` tokens."""
        columns = self._layout.fill(plan.seq_indices, plan.starts, plan.counts, padded)
        if plan.state_sources:
            self._fill_states(plan, padded)
        if self._limits.longest_span:
            self._fill_spans(plan)
        if self._on_gpu:
            self._chunks = long_chunks(plan.starts, plan.counts)
            self._by_token.send(np.s_[:, :padded])
            self._by_sequence.send(...)
            self._page_tables.send(np.s_[:, : len(plan.seq_indices), :columns])
            known, places = self._table.tokens.view(-1), self._by_token.tensor[0, :padded]
            torch.index_select(known, 0, places, out=self._token_ids[:padded])

    def _fill_spans(self, plan: StepPlan) -> None:
        """Let each token of an image see up to the image's last."""
        last_keys, stale, row = self._last_keys.host.numpy(), self._span_rows, 0
        last_keys[:stale] = self._span_rows = 0
        for seq_index, start, count in zip(plan.seq_indices, plan.starts, plan.counts, strict=True):
            for media in self._table.admissions[seq_index].media:
                for span in media.spans if media.positions[-1] >= start else ():
                    first, end = max(span.start - start, 0), min(span.stop - start, count)
                    if first < end:
                        last_keys[row + first : row + end] = span[-1]
                        self._span_rows = row + end
            row += count
        if self._on_gpu and (changed := max(stale, self._span_rows)):
            self._last_keys.send(np.s_[:changed])

    def _fill_states(self, plan: StepPlan, padded: int) -> None:
        sources, targets = self._state_sources.host.numpy(), self._state_targets.host.numpy()
        sources[: len(plan.state_sources)] = plan.state_sources
        targets[:padded] = -1
        targets[plan.state_targets[::2]] = plan.state_targets[1::2]
        if self._on_gpu:
            self._state_sources.send(np.s_[: len(plan.state_sources)])
            self._state_targets.send(np.s_[:padded])
