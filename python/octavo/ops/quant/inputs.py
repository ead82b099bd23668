"""The 8-bit inputs of a GPU's W8A8 layers, quantised by the kernel that computes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.ops.rowwise import Activation, native_activation
from octavo.ops.runtime.native import _C

SCALE_BLOCK: int = _C.SCALE_BLOCK


@dataclass(frozen=True)
class InputFormat:
    """How a layer's inputs are quantised: `x = scale * (value - zero_point)`."""

    dtype: torch.dtype
    """int8 or float8_e4m3fn."""
    scale: float | None = None
    """The static scale, or None for a dynamic one for each token."""
    zero_point: int = 0
    by_block: bool = False
    """Whether there is a dynamic scale for each token and each 128 columns."""


@dataclass(frozen=True)
class QuantizedRows:
    """A layer's inputs in 8 bits, with their scales."""

    values: Tensor
    scales: Tensor
    """`[tokens, 1]`, or a column for each block."""
    format: InputFormat
    dtype: torch.dtype
    """The dtype of the rows before they were quantised."""

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Rows = Tensor | QuantizedRows


def quantize(
    x: Tensor, into: InputFormat, activation: Activation = "identity", *, gated: bool = False
) -> QuantizedRows:
    """`activate`, quantised. 16 must divide the result's width."""
    out = _allocate(x, x.shape[-1] // (2 if gated else 1), into)
    _C.activate_and_quantize(*_arguments(out), x, native_activation(activation), gated)
    return out


def norm_and_quantize(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    into: InputFormat,
    eps: float,
    center: bool = False,
    residual: Tensor | None = None,
    branch_scale: float = 1.0,
) -> QuantizedRows:
    """`norm`, quantised."""
    out = _allocate(x, x.shape[-1], into)
    _C.norm_and_quantize(*_arguments(out), x, residual, weight, bias, eps, center, branch_scale)
    return out


def empty_scales(like: Tensor, blocks: int) -> Tensor:
    """`[tokens, blocks]` scales for TMA: column by column, each a multiple of 16 bytes."""
    return like.new_empty(blocks, -(-len(like) // 4) * 4, dtype=torch.float32).T[: len(like)]


def _allocate(x: Tensor, width: int, into: InputFormat) -> QuantizedRows:
    scales = empty_scales(x, -(-width // SCALE_BLOCK) if into.by_block else 1)
    return QuantizedRows(x.new_empty(len(x), width, dtype=into.dtype), scales, into, x.dtype)


def _arguments(out: QuantizedRows) -> tuple[Tensor, Tensor, float, int]:
    return out.values, out.scales, out.format.scale or 0.0, out.format.zero_point
