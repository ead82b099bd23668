"""Linear layers on a CPU, dense or quantised."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.ops.gemm.packed import PackedLinear, floats, present
from octavo.ops.packing.panels import pack_floats
from octavo.ops.quant.inputs import Rows
from octavo.ops.quant.weights import Weight, to_panels
from octavo.ops.rowwise import Activation, native_activation, new_rows
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C


@dataclass(frozen=True)
class CpuLinear(PackedLinear):
    """A linear layer in the panels that CPU kernels stream. Its fields are those of `Panels`."""

    weight: Tensor
    encoding: Any
    order: Tensor | None
    bias: Tensor | None

    @staticmethod
    def pack(weight: Weight, bias: Tensor | None, gated: bool) -> "CpuLinear":
        halves = 2 if gated else 1
        if bias is not None:
            bias = pack_floats(bias.float()[:, None], halves, streamed_zeros).flatten()
        packed = to_panels(weight, halves, streamed_zeros)
        return CpuLinear(weight.shape[1], len(weight) // halves, gated, *packed, bias)

    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        x = floats(x)
        out = new_rows(x, self.out_features)
        options = native_activation(activation), self.gated, self.encoding, self.order
        _C.linear(out, x, self.weight, self.bias, *options)
        return out

    def rounding_inputs(self) -> "CpuLinear":
        is_bfloat = self.weight.dtype == torch.bfloat16
        return replace(self, encoding=_C.Encoding.bfloat) if is_bfloat else self

    def tensors(self) -> list[Tensor]:
        return present(self.weight, self.order, self.bias)

    def embed(self, out: Tensor, ids: Tensor, scale: float, accumulate: bool) -> None:
        if self.gated or self.order is not None:
            return super().embed(out, ids, scale, accumulate)
        return _C.embed(out, self.weight, ids, scale, accumulate, self.encoding)
