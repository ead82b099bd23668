"""Packs weights in the order of a GPU's tensor-core fragments. See `csrc/gpu/gemm/slab.h`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.runtime.native import _C

if TYPE_CHECKING:
    from octavo.ops.quant.blocks import BlockWeight
    from octavo.ops.quant.scaled import ScaledWeight

_SLAB_ROWS, _SLAB_COLUMNS, _UNIT, _DEPTH_MULTIPLE = 16, 64, 32, 128
_ONE_GROUP = 30  # The `group_shift` that puts every column in group 0.
_ROWS_AT_ONCE = 2048  # Bounds the temporary copies that packing makes.


@dataclass(frozen=True)
class FragmentWeight:
    """A quantised matrix packed for a GPU. If gated, gate and up rows alternate.

    `FragmentWeight` in `csrc/core/gemm_ops.h` describes the fields.
    """

    slabs: Tensor
    scales: Tensor | None
    row_scales: Tensor
    codes: Any
    group_shift: int
    order: Tensor | None
    """The column of the inputs that each packed column takes, unless it takes its own.

    See `with_blank`.
    """

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self.slabs, self.scales, self.row_scales, self.codes, self.group_shift


def pack_scaled(weight: ScaledWeight, gated: bool, *, sparse: bool) -> FragmentWeight:
    """Pack a weight. If `sparse`, it is 2:4, and is kept so unless its columns have to move."""
    order, groups, shift = _arrange_columns(weight)
    bits, sparse = weight.code_bits, sparse and order is None
    name = "e4m3" if weight.dtype.is_floating_point else f"{'sparse_' * sparse}uint{bits}"
    sources = torch.arange(weight.shape[1], device=weight.device) if order is None else order
    sources = pad(sources, (0, -len(sources) % _DEPTH_MULTIPLE), value=-1)
    column_groups = groups[torch.arange(len(sources), device=weight.device) >> shift]

    slabs, scales, row_scales = [], [], []
    for rows in row_order(len(weight), gated, weight.device).split(_ROWS_AT_ONCE):
        part = weight[rows]
        codes, zeros = part.codes(), part.zero_points()
        blank = zeros[:, column_groups]
        codes = torch.where(sources >= 0, codes[:, sources], blank)
        slabs.append(_sparse_slabs(codes, blank, bits) if sparse else _slabs(codes, bits, 2))
        common, relative = _factor(part.scales)
        scales.append(((relative.view(torch.int32) + 0x80) & ~0xFF | zeros)[:, groups].T)
        row_scales.append(common)
    tensors = torch.cat(slabs, 1), torch.cat(scales, 1).contiguous(), torch.cat(row_scales)
    taken = None if order is None else order.clamp(min=0).int()
    return FragmentWeight(*tensors, _C.Codes[name], shift, taken)


def pack_blocks(weight: BlockWeight, gated: bool) -> FragmentWeight:
    """Interleave the blocks of each 16 rows, as `csrc/gpu/gemm/blocks.h` reads them."""
    size = _C.BLOCK_TYPES[weight.type][1]
    rows = row_order(len(weight), gated, weight.device)
    slabs = []
    for part in rows.split(_ROWS_AT_ONCE):
        blocks = weight.values[part].contiguous().unflatten(1, (-1, size))
        halves = pad(blocks, (size % 2, 0)).view(torch.int16).unflatten(0, (-1, _SLAB_ROWS))
        slabs.append(halves.permute(2, 0, 3, 1).flatten(2).contiguous().view(torch.int32))
    if (order := weight.order()) is not None:
        order = order.masked_fill(order < 0, weight.shape[1])
    codes = _C.Codes[weight.type]
    return FragmentWeight(torch.cat(slabs, 1), weight.grid, weight.scales[rows], codes, 0, order)


def has_blocks(codes: Any) -> bool:
    """Whether a member of `_C.Codes` is one of GGUF's types."""
    return codes.name in _C.BLOCK_TYPES


def with_blank(x: Tensor, codes: Any) -> Tensor:
    """Inputs for an `order` to take from. A block that is cut takes a last column of zeros."""
    return pad(x, (0, 1)) if has_blocks(codes) else x


def row_order(count: int, gated: bool, device: torch.device) -> Tensor:
    """The weight's row for each packed row. Padding repeats the first, and is never written out."""
    rows = torch.arange(count, device=device)
    return pad(rows.view(2, -1).T.flatten() if gated else rows, (0, -len(rows) % _SLAB_ROWS))


def _arrange_columns(weight: ScaledWeight) -> tuple[Tensor | None, Tensor, int]:
    """Arrange the columns in runs that each lie in one group: a power of two long, at least 32.

    Returns each packed column's source (-1 for padding; None if all stay), each run's group, and
    the runs' length as a shift.
    """
    groups = weight.column_groups()
    if weight.scales.shape[1] == 1:
        return None, groups[:1], _ONE_GROUP
    run = max(weight.group_size & -weight.group_size, _UNIT)
    order = None
    if not torch.equal(groups, groups[::run].repeat_interleave(run)[: len(groups)]):
        counts = groups.bincount()
        if (counts % run).any():
            run = _UNIT
        padding = -counts % run
        sorted_groups, columns = groups.sort(stable=True)
        groups = torch.repeat_interleave(counts + padding)
        before = (padding.cumsum(0) - padding)[sorted_groups]
        order = torch.full_like(groups, -1)
        order[torch.arange(len(columns), device=weight.device) + before] = columns
    groups = pad(groups, (0, -len(groups) % _DEPTH_MULTIPLE))
    return order, groups[::run], run.bit_length() - 1


def _factor(scales: Tensor) -> tuple[Tensor, Tensor]:
    """A scale for each row, and what is left for each group: at most 1, and with no rounding."""
    if scales.shape[1] == 1:
        return scales[:, 0], torch.ones_like(scales)
    common = torch.frexp(scales.abs().amax(1)).exponent.float().exp2()
    return common, scales / common[:, None]


def _slabs(codes: Tensor, bits: int, squares: int) -> Tensor:
    """`[depth / 64, strips, words]`, from codes of which `squares` 16 columns make a unit."""
    strips = len(codes) // _SLAB_ROWS
    # Rows are (strip, g, row), and columns (slab, unit, eight columns, c, one of a pair).
    codes = codes.reshape(strips, 8, 2, -1, 2, 2 * squares, 4, 2).permute(3, 0, 4, 1, 6, 5, 2, 7)
    depth = len(codes)
    codes = codes.reshape(-1, 16 // bits, 2).mT.reshape(depth, strips, -1)
    if bits == 4:
        codes = codes[..., ::2] | codes[..., 1::2] << 4
    return codes.contiguous().view(torch.int32)


def _sparse_slabs(codes: Tensor, blank: Tensor, bits: int) -> Tensor:
    fours = codes.unflatten(1, (-1, 4))
    unused = (codes == blank).view(fours.shape)
    if (unused.sum(-1) < 2).any():
        raise ValueError("a 2:4 weight has more than two non-zero values among four neighbours")
    places = unused.byte().argsort(dim=-1, stable=True)[..., :2].sort().values
    kept = _slabs(fours.gather(-1, places).flatten(1), bits, 1)
    places = places.byte().view(len(codes), -1, 4)
    places = places[..., 0] | places[..., 1] << 2 | places[..., 2] << 4 | places[..., 3] << 6
    # Rows are (strip, g, row), and bytes (slab, q, one of two).
    places = places.view(len(codes) // _SLAB_ROWS, 8, 2, -1, 4, 2).permute(3, 0, 1, 4, 2, 5)
    return torch.cat([kept, places.flatten(2).contiguous().view(torch.int32)], 2)


def plain_rows(matrix: Tensor, halves: int) -> Tensor:
    """An expert's float matrix in whole slabs. With two `halves`, their rows alternate."""
    matrix = matrix.unflatten(0, (halves, -1)).transpose(0, 1).flatten(0, 1)
    return pad(matrix, (0, -matrix.shape[1] % _SLAB_COLUMNS, 0, -len(matrix) % _SLAB_ROWS))


def plain_slabs(stack: Tensor) -> Tensor:
    """A stack of `plain_rows`, viewed as `ExpertMatmul` in `csrc/core/moe_ops.h` takes it."""
    count, rows, depth = stack.shape
    shape = count, rows // _SLAB_ROWS, _SLAB_ROWS, depth // _SLAB_COLUMNS, _SLAB_COLUMNS
    return stack.view(shape).permute(0, 3, 1, 2, 4)
