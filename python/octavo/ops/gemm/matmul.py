"""Linear layers on weights that are packed once for the device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo.ops.gemm.w8a8 import W8A8Linear
from octavo.ops.gemm.weight_only import WeightOnlyLinear
from octavo.ops.packing import panels
from octavo.ops.quant.inputs import InputFormat, QuantizedRows, Rows, quantize
from octavo.ops.quant.weights import Weight
from octavo.ops.rowwise import Activation, activated, native_activation, new_rows
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.native import _C


@dataclass(frozen=True)
class PackedLinear:
    """A weight matrix and its bias: for a CPU in the panels of `csrc/core/layer_ops.h`, and for a
    GPU as they came, which is how cuBLAS takes them.
    """

    weight: Tensor
    bias: Tensor | None
    in_features: int
    out_features: int
    gated: bool
    encoding: Any = _C.Encoding.plain
    order: Tensor | None = None


Packed = PackedLinear | WeightOnlyLinear | W8A8Linear


def pack_linear(weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Packed:
    """Pack an `[N, K]` float32, bfloat16 or float16 matrix, keeping its dtype, or a quantised one.

    If `gated`, its first N / 2 rows are the gate and the rest the up projection.
    """
    halves = 2 if gated else 1
    if len(weight.shape) != 2 or 0 in weight.shape or len(weight) % halves:
        raise ValueError(
            f"weight must be a non-empty [N, K] matrix, with N even if gated, "
            f"not {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have shape [{len(weight)}], not {list(bias.shape)}")
    sizes = weight.shape[1], len(weight) // halves
    if is_gpu(weight.device):
        if not isinstance(weight, Tensor):
            return W8A8Linear.pack(weight, bias, gated) or WeightOnlyLinear.pack(
                weight, bias, gated
            )
        weight = weight.contiguous()
        return PackedLinear(weight, None if bias is None else bias.to(weight), *sizes, gated)
    if bias is not None:
        bias = panels.pack_floats(bias.float()[:, None], halves).flatten()
    if isinstance(weight, Tensor):
        return PackedLinear(panels.pack_floats(weight, halves), bias, *sizes, gated)
    matrix, encoding, order = panels.pack_quantized(weight, halves)
    return PackedLinear(matrix, bias, *sizes, gated, encoding, order)


def input_format(packed: Packed) -> InputFormat | None:
    """How `linear` quantises this layer's inputs, unless they come so already."""
    return packed.inputs if isinstance(packed, W8A8Linear) else None


def linear(x: Rows, packed: Packed, activation: Activation = "identity") -> Tensor:
    """`activation(x @ weight.T + bias)`, or for gated weights `activation(gate) * up`.

    `x` is `[tokens, K]`. On a CPU it is float32, and a row's result does not depend on the other
    rows. On a GPU it has a plain weight's dtype, and may come in the layer's `input_format`.
    """
    if x.shape[1:] != (packed.in_features,):
        raise ValueError(f"x must have shape [*, {packed.in_features}], not {list(x.shape)}")
    if isinstance(packed, W8A8Linear):
        return packed(x, activation)
    if isinstance(x, QuantizedRows):
        raise ValueError("this layer does not take quantised inputs")
    if isinstance(packed, WeightOnlyLinear):
        return packed(x, activation)
    if is_gpu(x.device):
        out = torch.nn.functional.linear(x, packed.weight, packed.bias)
        return activated(out, activation, packed.gated)
    out = new_rows(x, packed.out_features)
    options = native_activation(activation), packed.gated, packed.encoding, packed.order
    _C.linear(out, x, packed.weight, packed.bias, *options)
    return out


def linear_and_quantize(
    x: Rows,
    packed: Packed,
    activation: Activation = "identity",
    *,
    into: InputFormat,
) -> QuantizedRows:
    """`linear`, with its result in the next layer's `input_format`."""
    if isinstance(packed, W8A8Linear):
        return quantize(packed.product(x), into, activation, gated=packed.gated)
    return quantize(linear(x, packed, activation), into)
