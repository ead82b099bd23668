"""Quantising a float matrix, with no calibration data: at load, and for dummy weights."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo import ops
from octavo.ops.packing.panels import dense_rows
from octavo.ops.quant.rotated import RotatedWeight
from octavo.ops.quant.scaled import ScaledWeight
from octavo.ops.runtime.native import _C

_WEIGHTS_AT_ONCE = {"cpu": 1 << 17, "cuda": 1 << 24}  # On a CPU the temporaries stay in the cache.

# How many steps to fit between a group's extremes, beyond the 15 that 4 bits have. A finer grid
# clips the extremes, and some grids simply happen to lie nearer the weights.
_EXTRA_STEPS = (0, -0.6, -0.3, 0.3, 0.6, 0.9, 1.3, 1.8)


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised, whatever the format that stores it."""

    kind: Literal["int8", "rotated", "fp8", "grouped", "blocks"]
    """The `kind` of the canonical weight."""
    bits: int = 8
    group_size: int | None = None
    """None for whole rows."""
    block_rows: int = 1
    """How many rows share their scales."""
    symmetric: bool = True
    sparse: bool = False
    inputs: ops.InputScaling | None = None
    """How inputs are quantised. A static scale is 1 until the checkpoint's is read."""
    block_type: str = ""
    """For the kind `blocks`: a key of `ops.BLOCK_TYPES`."""

    @staticmethod
    def of_blocks(type: str) -> "Scheme":
        """The scheme of one of GGUF's types, or of a 4-bit float. Its columns split anywhere."""
        return Scheme("blocks", block_type=type)

    def group_size_in(self, columns: int) -> int:
        return min(self.group_size or columns, columns)

    def bytes_of(self, rows: int, columns: int) -> int:
        """A packed matrix's rough size: its values, and four bytes for each group."""
        if self.kind == "blocks":
            weights, size = ops.BLOCK_TYPES[self.block_type]
            return rows * -(-columns // weights) * size
        return rows * (columns * self.bits // 8 + 4 * -(-columns // self.group_size_in(columns)))


INT4 = Scheme("grouped", bits=4, group_size=32, symmetric=False)
"""The scheme of `quantization="int4"`."""


def quantize(matrix: Tensor, scheme: Scheme, *, search: bool = True) -> ops.Weight:
    """Round to nearest. `search` looks for each 4-bit group's best grid."""
    steps = _EXTRA_STEPS if search else (0,)
    if scheme.kind == "blocks":  # Only dummy weights ask for these.
        deviation = float(matrix[:1].float().square().mean().sqrt())
        rows, columns = matrix.shape
        return ops.BlockWeight.random(scheme.block_type, rows, columns, deviation).to(matrix.device)
    if scheme.kind == "rotated":
        return RotatedWeight.nearest(matrix)
    if scheme == INT4 and matrix.shape[1] >= _C.GROUP_UNIT and not ops.is_gpu(matrix.device):
        return _round_int4(matrix, steps)
    blocks = max(_WEIGHTS_AT_ONCE[matrix.device.type] // matrix.shape[1] // scheme.block_rows, 1)
    pieces = matrix.split(blocks * scheme.block_rows)
    return ops.concatenate([_quantize(rows.float(), scheme, steps) for rows in pieces])


def _round_int4(matrix: Tensor, steps: tuple[float, ...]) -> ops.GroupedWeight:
    """What `_quantize` gives for `INT4`, from a CPU kernel."""
    rows, columns = matrix.shape
    groups = -(-columns // _C.GROUP_UNIT)
    codes = matrix.new_empty(rows, groups * _C.GROUP_UNIT, dtype=torch.uint8)
    scales = matrix.new_empty(rows, groups, dtype=torch.float32)
    zeros = codes.new_empty(rows, groups)
    _C.loading.round_int4(codes, scales, zeros, dense_rows(matrix), scales.new_tensor(steps))
    return ops.GroupedWeight(codes[:, :columns], scales, _C.GROUP_UNIT, 4, zeros)


def _quantize(rows: Tensor, scheme: Scheme, steps: tuple[float, ...]) -> ScaledWeight:
    columns = rows.shape[1]
    size = scheme.group_size_in(columns)
    groups = pad(rows, (0, -columns % size)).unflatten(1, (-1, size))
    if scheme.sparse:
        runs = groups.unflatten(2, (-1, 4))
        groups = runs.scatter(3, runs.abs().topk(2, largest=False).indices, 0).flatten(2)

    weight: ScaledWeight
    if scheme.kind == "fp8":
        scales = _block_peaks(groups, scheme.block_rows) / 448
        values = (groups / scales).clamp_(-448, 448).to(torch.float8_e4m3fn)
        weight = ops.Fp8Weight(values, scales, size, scheme.inputs)
    elif scheme.symmetric:
        middle = 2 ** (scheme.bits - 1)
        scales = _block_peaks(groups, scheme.block_rows) / (middle - 1)
        values = (groups / scales).round_()
        if scheme.kind == "int8":
            weight = ops.Int8Weight(
                values.char(), scales, size, scheme.inputs or ops.InputScaling()
            )
        else:
            codes = values.add_(middle).byte()
            weight = ops.GroupedWeight(codes, scales, size, scheme.bits, sparse=scheme.sparse)
    else:
        codes, scales, zeros = _fit_grids(groups, scheme.bits, steps)
        weight = ops.GroupedWeight(codes, scales, size, scheme.bits, zeros[..., 0])
    return replace(weight, values=weight.values.flatten(1)[:, :columns], scales=scales[..., 0])


def _block_peaks(groups: Tensor, block_rows: int) -> Tensor:
    peaks = groups.abs().amax(2, keepdim=True).clamp_(min=1e-20)
    if block_rows == 1:
        return peaks
    return torch.cat([block.amax(0).expand_as(block) for block in peaks.split(block_rows)])


def _fit_grids(
    groups: Tensor, bits: int, extra: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and zero points: of the grids tried, the one with the least squared error."""
    # A group to a column: sums down the columns vectorise, and sums along short rows do not.
    top, x = 2**bits - 1, groups.flatten(0, 1).T.contiguous()
    low, high = x.amin(0).clamp_(max=0), x.amax(0).clamp_(min=0)
    inverses = (top + x.new_tensor(extra)[:, None]) / (high - low).clamp_(min=1e-20)
    zeros = (top / 2 - (low + high) / 2 * inverses).round_().clamp_(0, top)
    levels, products = torch.empty_like(x), torch.empty_like(x)

    def fit(inverse: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
        """Set `levels`. Return their least-squares scale, and how much of the energy that keeps."""
        torch.mul(x, inverse, out=levels).round_().add_(zero).clamp_(0, top).sub_(zero)
        match = _fold(torch.mul(levels, x, out=products))
        scale = match / torch.mul(levels, levels, out=products).sum(0).clamp_(min=1)
        return scale, match * scale

    if len(extra) > 1:
        kept = torch.stack([fit(*grid)[1] for grid in zip(inverses, zeros, strict=True)])
        best = kept.max(0, keepdim=True).indices
        inverses, zeros = inverses.gather(0, best), zeros.gather(0, best)
    scales, _ = fit(inverses[0], zeros[0])
    shape = *groups.shape[:2], -1
    return levels.add_(zeros).T.reshape(shape).byte(), scales.view(shape), zeros.byte().view(shape)


def _fold(terms: Tensor) -> Tensor:
    """The sum down each column. This overwrites `terms`.

    The order of torch's own sum depends on a column's place, so a row would round in one way alone
    and in another as part of a fused matrix. Sums of small integers are exact in any order.
    """
    while len(terms) > 1:
        half = len(terms) // 2
        terms[:half].add_(terms[-half:])
        terms = terms[:-half]
    return terms[0].clone()
