"""Packs weights into the panels that CPU kernels stream. `csrc/core/layer_ops.h` has the layout.

A gated matrix has two `halves`, whose panels alternate.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.runtime.native import _C

if TYPE_CHECKING:
    from octavo.ops.quant.blocks import BlockWeight
    from octavo.ops.quant.scaled import ScaledWeight

Zeros = Callable[..., Tensor]
"""An allocator for a packed matrix, which is called as `torch.zeros` is."""


class Panels(NamedTuple):
    """A matrix packed for a CPU, as the arguments that describe it to a kernel."""

    matrix: Tensor
    encoding: Any = _C.Encoding.plain
    order: Tensor | None = None
    """The column of the inputs that each packed column takes, unless each takes its own."""


class _Groups(NamedTuple):
    """How a weight's columns fall into the groups that kernels take."""

    size: int
    owners: Tensor
    """For each packed group, the weight's group that it is part of."""
    order: Tensor | None
    """The weight's column for each packed one, or -1 for padding. None if they are the same."""


def pack_floats(matrix: Tensor, halves: int, zeros: Zeros) -> Tensor:
    """Pack a float32, bfloat16 or float16 matrix, keeping its dtype."""
    return pack_parts(matrix.chunk(halves), halves, zeros)


def can_pack_apart(parts: Sequence[Tensor], halves: int) -> bool:
    """Whether `pack_parts` takes these: each is a half, or no panel has rows of two."""
    first, *others = parts
    if any((each.dtype, each.shape[1]) != (first.dtype, first.shape[1]) for each in others):
        return False
    if halves == 2:
        return [len(each) for each in others] == [len(first)]
    return all(len(each) % _C.PANEL == 0 for each in parts[:-1])


def pack_parts(parts: Sequence[Tensor], halves: int, zeros: Zeros) -> Tensor:
    """Pack the float matrix that has the rows of each part in turn, without making that matrix."""
    dtype, depth = parts[0].dtype, parts[0].shape[1]
    if dtype == torch.bfloat16:
        depth += depth % 2
    counts = [_panels(len(part), 1) for part in parts]
    packed = zeros((sum(counts), depth, _C.PANEL), dtype=dtype)
    places = (packed[0::2], packed[1::2]) if halves == 2 else packed.split(counts)
    for place, part in zip(places, parts, strict=True):
        _C.loading.pack_floats(place, part)
    return packed


def pack_scaled(weight: ScaledWeight, halves: int, zeros: Zeros) -> Panels:
    """Pack a weight as groups, each of its scales and then its codes."""
    bits, is_float = weight.code_bits, weight.dtype.is_floating_point
    encoding = _C.Encoding["e4m3" if is_float else f"int{bits}"]
    size, owners, order = _groups_of(weight)
    if is_float and order is not None:
        raise ValueError(f"FP8 blocks must be a multiple of 32 wide, not {weight.group_size}")

    shape = _panels(len(weight), halves), len(owners), (4 + size * bits // 8) * _C.PANEL
    packed = zeros(shape, dtype=torch.uint8)
    # Padding meets inputs of zero, so it may hold any finite code.
    codes = dense_rows(weight.values if order is None else weight.values[:, order])
    scaling = weight.scales, None if is_float else weight.zero_points(), owners
    _C.loading.pack_codes(packed, codes, *scaling, encoding, halves == 2)
    return Panels(packed, encoding, None if order is None else order.int())


def pack_blocks(weight: BlockWeight, halves: int, zeros: Zeros) -> Panels:
    """Pack a weight as steps of a block for each row. See `csrc/core/block_types.h`."""
    size, _, step_bytes = _C.BLOCK_TYPES[weight.type]
    panel_bytes = weight.depth // size * step_bytes + 4 * _C.PANEL
    packed = zeros((_panels(len(weight), halves), 1, panel_bytes), dtype=torch.uint8)
    stored, encoding = (dense_rows(weight.values), weight.scales), _C.Encoding[weight.type]
    _C.loading.pack_blocks(packed, *stored, weight.grid, encoding, halves == 2)
    return Panels(packed, encoding, weight.order())


def rounding(matrix: Tensor, encoding: Any) -> Any:
    """The encoding of the same panels that lets kernels round their inputs, if there is one."""
    if matrix.dtype == torch.bfloat16:
        return _C.Encoding.bfloat
    return _C.Encoding.__members__.get(f"{encoding.name}_rounding", encoding)


def packed_depth(weight: ScaledWeight) -> int:
    """How many columns the weight has once packed, with its padding."""
    size, owners, _ = _groups_of(weight)
    return size * len(owners)


def dense_rows(matrix: Tensor) -> Tensor:
    """The matrix, copied only if the neighbours in a row are not neighbours in memory."""
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


def _groups_of(weight: ScaledWeight) -> _Groups:
    """Kernels take groups of one size, within limits. So large groups are split, small and uneven
    ones are padded, and those of act-order are gathered.
    """
    unit, limit, depth = _C.GROUP_UNIT, _C.MAX_GROUP_SIZE, weight.shape[1]
    units = -(-min(weight.group_size, depth) // unit)
    if weight.scales.shape[1] == 1:
        size = -(-units // -(-units * unit // limit)) * unit
    else:
        size = next(size for size in range(limit, 0, -unit) if units * unit % size == 0)
    if weight.has_act_order:
        return _plan_groups(weight.column_groups(), size)
    return _plan_even_groups(depth, weight.group_size, size)


@lru_cache(32)  # Planning takes longer than packing an expert, and a model has few shapes.
def _plan_even_groups(depth: int, group_size: int, size: int) -> _Groups:
    return _plan_groups(torch.arange(depth, device="cpu") // group_size, size)


def _plan_groups(column_groups: Tensor, size: int) -> _Groups:
    groups, by_group = column_groups.sort(stable=True)
    counts, natural = groups.bincount(), torch.arange(len(groups), device="cpu")
    pieces = -(-counts // size)
    padding = pieces * size - counts
    order = groups.new_full((int(pieces.sum()) * size,), -1)
    order[natural + (padding.cumsum(0) - padding)[groups]] = by_group
    in_order = torch.equal(order[: len(groups)], natural)
    return _Groups(size, torch.repeat_interleave(pieces), None if in_order else order)


def _panels(rows: int, halves: int) -> int:
    return -(-rows // halves // _C.PANEL) * halves
