"""Packs weights into the panels that CPU kernels stream. `csrc/core/layer_ops.h` has the layout.

A gated matrix has two `halves`, whose panels alternate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.runtime.native import _C

if TYPE_CHECKING:
    from octavo.ops.quant.scaled import ScaledWeight

Zeros = Callable[..., Tensor]
"""An allocator for a packed matrix, which is called as `torch.zeros` is."""

_PANELS_AT_ONCE = 256  # Bounds the temporary copies that packing makes.


class Panels(NamedTuple):
    """A matrix packed for a CPU, as the arguments that describe it to a kernel."""

    matrix: Tensor
    encoding: Any = _C.Encoding.plain
    order: Tensor | None = None
    """The column of the inputs that each packed column takes, unless each takes its own."""


def pack_floats(matrix: Tensor, halves: int, zeros: Zeros) -> Tensor:
    """Pack a float32, bfloat16 or float16 matrix, keeping its dtype."""
    run = 2 if matrix.dtype == torch.bfloat16 else 1  # Neighbouring inputs that stay together.
    runs = -(-matrix.shape[1] // run)
    packed = zeros((*_panels(len(matrix), halves), runs, _C.PANEL, run), dtype=matrix.dtype)
    for rows, into in _pieces(len(matrix), packed):
        padded = pad(matrix[rows], (0, 1)) if matrix.shape[1] % run else matrix[rows]
        into.copy_(_by_panel(padded.unflatten(1, (runs, run))).transpose(1, 2))
    return packed.view(-1, runs * run, _C.PANEL)


def pack_scaled(weight: ScaledWeight, halves: int, zeros: Zeros) -> Panels:
    """Pack a weight as groups, each of its scales and then its codes."""
    bits, is_float = weight.code_bits, weight.dtype.is_floating_point
    encoding = _C.Encoding["e4m3" if is_float else f"int{bits}"]
    columns, owners = _plan_groups(weight)
    (groups, size), depth = columns.shape, weight.shape[1]
    in_order = torch.equal(columns.flatten()[:depth], torch.arange(depth))
    if is_float and not in_order:
        raise ValueError(f"FP8 blocks must be a multiple of 32 wide, not {weight.group_size}")

    run = torch.uint8 if is_float else torch.int32  # An output's codes that stay together.
    header = 4 * _C.PANEL
    shape = groups, header + size * bits // 8 * _C.PANEL
    packed = zeros((*_panels(len(weight), halves), *shape), dtype=torch.uint8)
    for rows, into in _pieces(len(weight), packed):
        codes, scales = weight[rows].codes(), _scale_words(weight[rows])
        # Padding meets inputs of zero, so it may hold any finite code.
        codes = pad(codes, (0, groups * size - depth)) if in_order else codes[:, columns.flatten()]
        codes = codes.flatten().view(run)
        if bits == 4:
            codes = codes[0::2] | codes[1::2] << 4
        lines = _by_panel(codes.view(len(scales), groups, -1)).permute(0, 2, 3, 1)
        into[..., header:].view(run).unflatten(2, lines.shape[2:]).copy_(lines)
        into[..., :header].view(torch.int32).copy_(_by_panel(scales[:, owners]).mT)
    return Panels(packed.flatten(0, 1), encoding, None if in_order else columns.flatten().int())


def packed_depth(weight: ScaledWeight) -> int:
    """How many columns the weight has once packed, with its padding."""
    return _plan_groups(weight)[0].numel()


def _plan_groups(weight: ScaledWeight) -> tuple[Tensor, Tensor]:
    """The columns of each packed group, padded with -1, and the weight's group that it is part of.

    Kernels take groups of one size, within limits. So large groups are split, small and uneven
    ones are padded, and those of act-order are gathered.
    """
    unit, limit = _C.GROUP_UNIT, _C.MAX_GROUP_SIZE
    units = -(-min(weight.group_size, weight.shape[1]) // unit)
    if weight.scales.shape[1] == 1:
        size = -(-units // -(-units * unit // limit)) * unit
    else:
        size = next(size for size in range(limit, 0, -unit) if units * unit % size == 0)

    groups, by_group = weight.column_groups().sort(stable=True)
    counts = groups.bincount()
    pieces = -(-counts // size)
    padding = pieces * size - counts
    columns = torch.full((int(pieces.sum()) * size,), -1)
    columns[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[groups]] = by_group
    return columns.view(-1, size), torch.repeat_interleave(pieces)


def _scale_words(weight: ScaledWeight) -> Tensor:
    """The float32 scales as int32. For integer codes, the lowest byte holds the zero point."""
    words = weight.scales.contiguous().view(torch.int32)
    if weight.dtype.is_floating_point:
        return words
    # The 16 significant bits that remain hold a float16 or bfloat16 scale exactly.
    return (words + 0x80) & ~0xFF | weight.zero_points()


def _panels(rows: int, halves: int) -> tuple[int, int]:
    return -(-rows // halves // _C.PANEL), halves


def _pieces(rows: int, packed: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few rows of the matrix at a time, with the panels that they go into."""
    height, step = rows // packed.shape[1], _PANELS_AT_ONCE * _C.PANEL
    for half, target in enumerate(packed.unbind(1)):
        for first, into in zip(range(0, height, step), target.split(_PANELS_AT_ONCE), strict=True):
            yield slice(half * height + first, half * height + min(first + step, height)), into


def _by_panel(rows: Tensor) -> Tensor:
    if missing := -len(rows) % _C.PANEL:
        rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
    return rows.unflatten(0, (-1, _C.PANEL))
