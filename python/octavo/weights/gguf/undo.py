"""The inverses of what llama.cpp's converter does to tensors. None dequantises a matrix."""

from collections.abc import Callable

import torch
from torch import Tensor

from octavo import ops

Undo = Callable[[ops.Weight], ops.Weight]


def on_floats(change: Callable[[Tensor], Tensor]) -> Undo:
    """A change of a tensor that is no layer's matrix."""
    return lambda weight: change(ops.dequantize(weight))


less_one = on_floats(lambda weight: weight.float() - 1)
"""For a norm that scales by 1 + w, which is stored with the 1 added."""
log_of_negated = on_floats(lambda decay: decay.float().neg().log())
"""For `A_log`, which is stored as -exp(A_log)."""
flat = on_floats(torch.flatten)
as_matrix = on_floats(torch.atleast_2d)
"""For a matrix that may have one row, and is then stored as a vector."""
depthwise = on_floats(lambda kernel: kernel.reshape(len(kernel), 1, -1))
"""For a convolution's `[channels, 1, taps]`, which is stored without the 1."""


def rotary_halves(heads: int) -> Undo:
    """Each head's rotary pairs are stored as neighbours. Put them half a head apart."""
    return lambda rows: rows[torch.arange(len(rows)).view(heads, -1, 2).transpose(1, 2).flatten()]


def by_group(groups: int, *sizes: int) -> Undo:
    """Parts of these sizes are stored in turn. Put each group's share of them together."""
    parts = torch.arange(sum(sizes)).split(list(sizes))
    order = torch.cat([part.view(groups, -1) for part in parts], dim=1).flatten()
    return lambda rows: rows[order]


def untiled_rows(key_heads: int, value_heads: int, size: int, first: int = 0) -> Undo:
    """Value head j is stored as key head j % key_heads's. Put each key head's side by side.

    The heads have `size` rows each, and begin at row `first`.
    """
    order = torch.cat([torch.arange(first), first + _untiled(key_heads, value_heads, size)])
    return lambda rows: rows[order]


def untiled_columns(key_heads: int, value_heads: int, size: int) -> Undo:
    """Like `untiled_rows`, for the matrix that reads the heads' outputs."""
    order = _untiled(key_heads, value_heads, size)

    def untiled(weight: ops.Weight) -> ops.Weight:
        if isinstance(weight, ops.BlockWeight):
            return weight.take_columns(order)
        return ops.dequantize(weight)[:, order]

    return untiled


def _untiled(key_heads: int, value_heads: int, size: int) -> Tensor:
    return torch.arange(value_heads * size).view(-1, key_heads, size).transpose(0, 1).flatten()
