"""`pool_groups` in plain torch."""

from itertools import pairwise

import torch
from torch import Tensor


def pool_groups(
    values: Tensor,
    gates: Tensor | None,
    pending: Tensor,
    entries: Tensor,
    positions: Tensor,
    pending_slots: Tensor,
    entry_slots: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    *,
    position_bias: Tensor | None = None,
    overlap: bool = False,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    cos_sin: Tensor | None = None,
    step_angles: bool = False,
    interleaved: bool = False,
    trailing: bool = False,
) -> None:
    page_size, (per_page, width), channels = pending.shape[2], entries.shape[2:], values.shape[1]
    ratio, largest = page_size // per_page, torch.finfo(pending.dtype).max
    kept = values, gates, cos_sin[: len(values)] if cos_sin is not None and step_angles else None
    inputs = torch.cat([each.float() for each in kept if each is not None], dim=1)
    inputs, slots = inputs.clamp(-largest, largest)[pending_slots >= 0], pending_slots.long()
    slots = slots[slots >= 0]
    pending[slots // page_size, 0, slots % page_size, : inputs.shape[1]] = inputs.to(pending.dtype)

    for pages, rows in zip(page_table, pairwise(query_starts.tolist()), strict=True):
        for token in range(*rows):
            end, slot = int(positions[token]) + 1, int(entry_slots[token])
            if end % ratio or min(slot, int(pending_slots[token])) < 0:
                continue
            at = torch.arange(max(end - ratio * (1 + overlap), 0), end, device=pending.device)
            group = pending[pages[at // page_size].long(), 0, at % page_size].double()
            x = group[:, :channels]
            scores = torch.zeros_like(x) if gates is None else group[:, channels : 2 * channels]
            if position_bias is not None:
                scores = scores + position_bias[at % ratio]
            x, scores = (torch.cat([y[:-ratio, :width], y[-ratio:, -width:]]) for y in (x, scores))
            entry = (x * scores.softmax(0)).sum(0)
            if norm_weight is not None:
                entry *= norm_weight * (entry.square().mean() + eps).rsqrt()
            if cos_sin is not None:
                size = cos_sin.shape[1]
                own = group[-ratio, inputs.shape[1] - size : inputs.shape[1]]
                angles = own if step_angles else cos_sin[end - ratio]
                _rotate(entry[-size:] if trailing else entry[:size], angles, interleaved)
            limit = torch.finfo(entries.dtype).max
            entry = entry.clamp(-limit, limit).to(entries.dtype)
            entries[slot // page_size, 0, slot % page_size // ratio] = entry


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    cos, sin = cos_sin.chunk(2)
    a, b = (x[0::2], x[1::2]) if interleaved else x.chunk(2)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
