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

    @staticmethod
    def empty(like: Tensor, width: int, into: InputFormat) -> "QuantizedRows":
        """Uninitialised rows, one for each of `like`'s."""
        values = like.new_empty(len(like), width, dtype=into.dtype)
        scales = empty_scales(like, -(-width // SCALE_BLOCK) if into.by_block else 1)
        return QuantizedRows(values, scales, into, like.dtype)

    @property
    def arguments(self) -> tuple[Tensor, Tensor, float, int]:
        """As a kernel that writes the rows takes them."""
        return self.values, self.scales, self.format.scale or 0.0, self.format.zero_point

    @property
    def shape(self) -> torch.Size:
        return self.values.shape


Rows = Tensor | QuantizedRows


def quantize(
    x: Tensor, into: InputFormat, activation: Activation = "identity", *, gated: bool = False
) -> QuantizedRows:
    """`activate`, quantised. 16 must divide the result's width."""
    out = QuantizedRows.empty(x, x.shape[-1] // (2 if gated else 1), into)
    _C.activate_and_quantize(*out.arguments, x, native_activation(activation), gated)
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
    out = QuantizedRows.empty(x, x.shape[-1], into)
    _C.norm_and_quantize(*out.arguments, x, residual, weight, bias, eps, center, branch_scale)
    return out


def empty_scales(like: Tensor, blocks: int) -> Tensor:
    """`[tokens, blocks]` scales for TMA: column by column, each a multiple of 16 bytes."""
    return like.new_empty(blocks, -(-len(like) // 4) * 4, dtype=torch.float32).T[: len(like)]
