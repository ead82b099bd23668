"""Linear layers on weights that are packed once for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.devices import is_gpu
from octavo.ops.memory import streamed_zeros
from octavo.ops.native import _C
from octavo.ops.quantized import Weight, dequantize
from octavo.ops.rowwise import Activation, activate, native_activation, new_rows

_PANELS_AT_ONCE = 256  # Bounds the temporary copies that packing makes.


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
    weight = dequantize(weight)
    in_features, out_features = weight.shape[1], len(weight) // halves
    if is_gpu(weight.device):
        weight, bias = weight.contiguous(), None if bias is None else bias.to(weight)
    else:
        weight = _to_panels(weight, halves)
        bias = None if bias is None else _to_panels(bias.float()[:, None], halves).flatten()
    return PackedLinear(weight, bias, in_features, out_features, gated)


def linear(x: Tensor, packed: PackedLinear, activation: Activation = "identity") -> Tensor:
    """`activation(x @ weight.T + bias)`, or for gated weights `activation(gate) * up`.

    `x` is `[tokens, K]`. On a CPU it is float32, and a row's result does not depend on the other
    rows. On a GPU it has the weight's dtype.
    """
    if x.shape[1:] != (packed.in_features,):
        raise ValueError(f"x must have shape [*, {packed.in_features}], not {list(x.shape)}")
    if is_gpu(x.device):
        out = torch.nn.functional.linear(x, packed.weight, packed.bias)
        plain = activation == "identity" and not packed.gated
        return out if plain else activate(out, activation, gated=packed.gated)
    out = new_rows(x, packed.out_features)
    _C.linear(out, x, packed.weight, packed.bias, native_activation(activation), packed.gated)
    return out


def _to_panels(matrix: Tensor, halves: int) -> Tensor:
    run = 2 if matrix.dtype == torch.bfloat16 else 1  # Neighbouring inputs that stay together.
    runs = -(-matrix.shape[1] // run)
    panels = -(-len(matrix) // halves // _C.PANEL)
    packed = streamed_zeros((panels, halves, runs, _C.PANEL, run), matrix.dtype)
    for source, target in zip(matrix.chunk(halves), packed.unbind(1), strict=True):
        pieces = source.split(_PANELS_AT_ONCE * _C.PANEL), target.split(_PANELS_AT_ONCE)
        for rows, into in zip(*pieces, strict=True):
            rows = pad(rows, (0, -rows.shape[1] % run, 0, -len(rows) % _C.PANEL))
            into.copy_(rows.reshape(-1, _C.PANEL, runs, run).transpose(1, 2))
    return packed.view(panels * halves, runs * run, _C.PANEL)
