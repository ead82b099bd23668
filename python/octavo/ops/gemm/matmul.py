"""The ops of a linear layer: packing its weights once for the device, and multiplying by them."""

from collections.abc import Sequence

from torch import Tensor

from octavo.ops.gemm.cpu import CpuLinear
from octavo.ops.gemm.dense import DenseLinear
from octavo.ops.gemm.packed import PackedLinear
from octavo.ops.gemm.split import SplitLinear
from octavo.ops.gemm.w8a8 import W8A8Linear
from octavo.ops.gemm.weight_only import WeightOnlyLinear
from octavo.ops.packing.panels import can_pack_apart
from octavo.ops.quant.inputs import InputFormat, QuantizedRows, Rows
from octavo.ops.quant.weights import MixedWeight, Weight, alike_runs, concatenate
from octavo.ops.rowwise import Activation
from octavo.ops.runtime.devices import is_gpu


def pack_linear(weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> PackedLinear:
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
    if isinstance(weight, MixedWeight):
        return pack_fused([weight], bias, gated=gated)
    if not is_gpu(weight.device):
        return CpuLinear.pack(weight, bias, gated)
    if isinstance(weight, Tensor):
        return DenseLinear.pack(weight, bias, gated)
    return W8A8Linear.pack(weight, bias, gated) or WeightOnlyLinear.pack(weight, bias, gated)


def pack_fused(parts: Sequence[Weight], bias: Tensor | None, *, gated: bool) -> PackedLinear:
    """`pack_linear` of the parts concatenated. A CPU packs dense parts from where they lie."""
    parts, *others = runs = alike_runs(parts)
    if others:
        heights = [sum(map(len, run)) for run in runs]
        biases = [None] * len(runs) if bias is None else bias.split(heights)
        packed = (pack_fused(*each, gated=False) for each in zip(runs, biases, strict=True))
        return SplitLinear(
            parts[0].shape[1], sum(heights) // (2 if gated else 1), gated, tuple(packed)
        )
    dense = [part for part in parts if isinstance(part, Tensor) and part.numel()]
    on_cpu = not is_gpu(parts[0].device)
    if on_cpu and len(dense) == len(parts) and can_pack_apart(dense, 2 if gated else 1):
        return CpuLinear.pack_apart(dense, bias, gated)
    return pack_linear(concatenate(parts), bias, gated=gated)


def linear(x: Rows, packed: PackedLinear, activation: Activation = "identity") -> Tensor:
    """`activation(x @ weight.T + bias)`, or for gated weights `activation(gate) * up`.

    `x` is `[tokens, K]`. On a CPU it is float32, and a row's result does not depend on the other
    rows. On a GPU it has a plain weight's dtype, and may come in `packed.input_format`.
    """
    _check_inputs(x, packed)
    return packed(x, activation)


def linear_and_quantize(
    x: Rows, packed: PackedLinear, activation: Activation = "identity", *, into: InputFormat
) -> QuantizedRows:
    """`linear`, with its result in the next layer's `input_format`."""
    _check_inputs(x, packed)
    return packed.quantized_outputs(x, activation, into)


def _check_inputs(x: Rows, packed: PackedLinear) -> None:
    if x.shape[1:] != (packed.in_features,):
        raise ValueError(f"x must have shape [*, {packed.in_features}], not {list(x.shape)}")
