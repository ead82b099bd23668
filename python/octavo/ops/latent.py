"""The ops on either side of attention over rows: what prepares a row, and per-head projections."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.ops.moe.stack import Stack
from octavo.ops.packing.panels import rounding
from octavo.ops.quant.weights import Weight, dequantize
from octavo.ops.rowwise import new_rows
from octavo.ops.runtime import invariance
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


@replaceable
def rotate_rows(
    x: Tensor,
    out: Tensor | None = None,
    *,
    norm_size: int = 0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = False,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    rotary_start: int = 0,
    interleaved: bool = False,
    inverse: bool = False,
    cache: Tensor | None = None,
    cache_scales: Tensor | None = None,
    slots: Tensor | None = None,
) -> None:
    """Norm, rotate and store `[tokens, heads, width]` rows. Each stage is optional.

    1. RMSNorm of the first `norm_size` channels, or LayerNorm if `center`. `weight` and `bias` are
       float32, and may be left out.
    2. Rotary as in `rotate_and_cache`, of the channels from `rotary_start` on. `inverse` undoes it.
    3. The result goes to `out`, which may be `x`, and to its int32 `slots` in a `cache` of
       `[pages, heads, entries, width]`. A negative slot is skipped. The cache holds the result
       over its head's float32 `cache_scales`, saturated.
    """
    norm = norm_size, weight, bias, center, eps
    rotary = positions, cos_sin, rotary_start, interleaved, inverse
    _C.rotate_rows(out, x, *norm, *rotary, cache, cache_scales, slots)


@dataclass(frozen=True)
class PackedGroups:
    """The result of `pack_grouped`: a CPU's panels for each group, or a GPU's plain matrices."""

    in_features: int
    out_features: int
    weight: Tensor
    encoding: Any
    order: Tensor | None

    def rounding_inputs(self) -> "PackedGroups":
        """The same matrices, with the freedom of `PackedLinear.rounding_inputs`."""
        if is_gpu(self.weight.device):
            return self
        return replace(self, encoding=rounding(self.weight, self.encoding))


def pack_grouped(matrices: Sequence[Weight], dtype: torch.dtype | None = None) -> PackedGroups:
    """Pack an `[N, K]` matrix for each group. All must have one shape and one quantisation.

    A CPU keeps them as they are quantised. A GPU keeps floats, of `dtype` if that is given.
    """
    if len({matrix.shape for matrix in matrices}) != 1 or len(matrices[0].shape) != 2:
        raise ValueError("there must be one or more [N, K] matrices, all of the same shape")
    rows, columns = matrices[0].shape
    if is_gpu(matrices[0].device):
        floats = torch.stack([dequantize(matrix).to(dtype) for matrix in matrices])
        return PackedGroups(columns, rows, floats.contiguous(), _C.Encoding.plain, None)
    stack = Stack(len(matrices), halves=1)
    for matrix in matrices:
        stack.add(matrix)
    return PackedGroups(columns, rows, *stack.packing())


def grouped_linear(x: Tensor, packed: PackedGroups, out: Tensor | None = None) -> Tensor:
    """`x[:, g] @ matrices[g].T` for each group `g`, from `[tokens, groups, K]`.

    `x` has the dtype that `linear` takes. `out`, if given, may be some channels of wider groups.
    """
    groups = len(packed.weight)
    if x.shape[1:] != (groups, packed.in_features):
        raise ValueError(
            f"x must have shape [*, {groups}, {packed.in_features}], not {list(x.shape)}"
        )
    if out is None:
        out = new_rows(x, groups, packed.out_features)
    elif out.shape != (shape := (len(x), groups, packed.out_features)):
        raise ValueError(f"out must have shape {list(shape)}, not {list(out.shape)}")
    if is_gpu(x.device) and not invariance.required():  # BLAS orders its sums by the batch.
        torch.bmm(x.transpose(0, 1), packed.weight.mT, out=out.transpose(0, 1))
    else:
        _C.grouped_linear(out, x, packed.weight, packed.encoding, packed.order)
    return out
