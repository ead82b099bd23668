"""Linear layers on a CPU, dense or quantised."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from octavo.ops.gemm.packed import PackedLinear, floats, present
from octavo.ops.packing.panels import Panels, pack_floats, pack_parts, rounding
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
        packed = to_panels(weight, halves, streamed_zeros)
        return CpuLinear._of(packed, len(weight), weight.shape[1], bias, halves)

    @staticmethod
    def pack_apart(parts: Sequence[Tensor], bias: Tensor | None, gated: bool) -> "CpuLinear":
        """Pack the rows of each part in turn. They must pass `can_pack_apart`."""
        halves = 2 if gated else 1
        packed = Panels(pack_parts(parts, halves, streamed_zeros))
        return CpuLinear._of(packed, sum(map(len, parts)), parts[0].shape[1], bias, halves)

    @staticmethod
    def _of(packed: Panels, rows: int, depth: int, bias: Tensor | None, halves: int) -> "CpuLinear":
        if bias is not None:
            bias = pack_floats(bias.float()[:, None], halves, streamed_zeros).flatten()
        return CpuLinear(depth, rows // halves, halves == 2, *packed, bias)

    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        x = floats(x)
        out = new_rows(x, self.out_features)
        self.write(out, x, activation)
        return out

    def write(self, out: Tensor, x: Tensor, activation: Activation = "identity") -> None:
        options = native_activation(activation), self.gated, self.encoding, self.order
        _C.linear(out, x, self.weight, self.bias, *options)

    def rounding_inputs(self) -> "CpuLinear":
        return replace(self, encoding=rounding(self.weight, self.encoding))

    def tensors(self) -> list[Tensor]:
        return present(self.weight, self.order, self.bias)

    def embed(self, out: Tensor, ids: Tensor, scale: float, accumulate: bool) -> None:
        if self.gated or self.order is not None:
            return super().embed(out, ids, scale, accumulate)
        return _C.embed(out, self.weight, ids, scale, accumulate, self.encoding)
