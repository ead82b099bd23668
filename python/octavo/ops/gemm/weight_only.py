"""Products of quantised weights and 16-bit inputs on a GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.ops.gemm.dense import DenseLinear
from octavo.ops.gemm.packed import GpuKernel, PackedLinear, floats, present
from octavo.ops.packing.fragments import FragmentWeight, has_blocks, row_order, with_blank
from octavo.ops.quant.inputs import Rows
from octavo.ops.quant.weights import QuantizedWeight
from octavo.ops.rowwise import Activation, native_activation, new_rows
from octavo.ops.runtime import fallbacks, invariance
from octavo.ops.runtime.devices import gpu_capability, gpu_processors
from octavo.ops.runtime.native import _C

# Room to split K: the most blocks that a processor holds, and the largest tile of one.
_BLOCKS_PER_PROCESSOR, _TILE_ROWS, _TILE_TOKENS = 4, 128, 64
# With more tokens than these, on tensor cores and without, arithmetic outweighs the trip of a
# 16-bit copy through memory. The weight is then unpacked for the BLAS library, which is faster.
MOST_TOKENS, _MOST_PORTABLE_TOKENS = 512, 32


@dataclass(frozen=True)
class WeightOnlyLinear(PackedLinear):
    """A GPU linear layer with quantised weights and 16-bit inputs.

    Its calls share split-K counters, the `tickets`, so use one stream at a time.
    """

    weight: FragmentWeight
    bias: Tensor | None
    tickets: Tensor

    @staticmethod
    def pack(weight: QuantizedWeight, bias: Tensor | None, gated: bool) -> "WeightOnlyLinear":
        packed = weight.to_fragments(gated)
        if bias is not None:
            rows = row_order(len(weight), gated, weight.device)
            bias = bias.to(weight.device, torch.float32)[rows]
        blocks = _BLOCKS_PER_PROCESSOR * gpu_processors(weight.device)
        outputs = len(weight) // (2 if gated else 1)
        tickets = packed.slabs.new_zeros(blocks)
        return WeightOnlyLinear(weight.shape[1], outputs, gated, packed, bias, tickets)

    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        x = self._in_order(floats(x))
        if _unpacks(x):
            return self._by_unpacking(x, activation)
        out = new_rows(x, self.out_features)
        self._multiply(out, x, activation)
        return out

    def write(self, out: Tensor, x: Tensor) -> None:
        if _unpacks(x):
            return super().write(out, x)
        return self._multiply(out, self._in_order(x), "identity")

    def tensors(self) -> list[Tensor]:
        weight = self.weight
        return present(weight.slabs, weight.scales, weight.row_scales, weight.order, self.bias)

    @property
    def gpu_kernel(self) -> GpuKernel:
        return GpuKernel("mixed_matmul", self.weight.codes.name)

    def embed(self, out: Tensor, ids: Tensor, scale: float, accumulate: bool) -> None:
        if self.gated or self.weight.order is not None or not has_blocks(self.weight.codes):
            return super().embed(out, ids, scale, accumulate)
        rows = new_rows(out, self.in_features) if accumulate or scale != 1 else out
        _C.unpack(rows, *self.weight.arguments, False, ids)
        if rows is not out:
            out.add_(rows, alpha=scale) if accumulate else torch.mul(rows, scale, out=out)
        return None

    def _in_order(self, x: Tensor) -> Tensor:
        order = self.weight.order
        return x if order is None else with_blank(x, self.weight.codes).index_select(1, order)

    def _multiply(self, out: Tensor, x: Tensor, activation: Activation) -> None:
        room = len(self.tickets) * _TILE_ROWS * min(len(x), _TILE_TOKENS)
        scratch = x.new_empty(room, dtype=torch.float32), self.tickets
        epilogue = self.bias, native_activation(activation), self.gated
        _C.mixed_matmul(out, x, *self.weight.arguments, *epilogue, *scratch)

    def _by_unpacking(self, x: Tensor, activation: Activation) -> Tensor:
        halves = 2 if self.gated else 1
        dense = x.new_empty(halves * self.out_features, x.shape[1])
        _C.unpack(dense, *self.weight.arguments, self.gated, None)
        bias = self.bias
        if bias is not None:
            bias = bias[: len(dense)].view(-1, halves).T.flatten().to(x.dtype)
        return DenseLinear.pack(dense, bias, self.gated)(x, activation)


def _unpacks(x: Tensor) -> bool:
    if fallbacks.is_withdrawn("mixed_matmul"):
        return True
    if invariance.required():
        return False
    portable = gpu_capability(x.device) < 80 or x.dtype == torch.float32
    most = (
        _MOST_PORTABLE_TOKENS if portable or fallbacks.is_portable("mixed_matmul") else MOST_TOKENS
    )
    return len(x) > most and not fallbacks.is_withdrawn("unpack")
