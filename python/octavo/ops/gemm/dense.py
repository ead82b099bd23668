"""Linear layers with float weights on a GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.ops.gemm.hopper import cutlass_matmul, has_hopper_kernel
from octavo.ops.gemm.packed import GpuKernel, PackedLinear, floats, present
from octavo.ops.quant.inputs import Rows
from octavo.ops.rowwise import Activation, activated, native_activation, new_rows
from octavo.ops.runtime import invariance
from octavo.ops.runtime.native import _C

MOST_OWN_TOKENS = 128
"""Beyond this, arithmetic sets the pace, and Hopper's own instructions are worth having."""


@dataclass(frozen=True)
class DenseLinear(PackedLinear):
    """A linear layer that keeps its plain `[N, K]` matrix, for the GPU's BLAS library."""

    weight: Tensor
    bias: Tensor | None

    @staticmethod
    def pack(weight: Tensor, bias: Tensor | None, gated: bool) -> "DenseLinear":
        sizes = weight.shape[1], len(weight) // (2 if gated else 1)
        bias = None if bias is None else bias.to(weight)
        return DenseLinear(*sizes, gated, weight.contiguous(), bias)

    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        x = floats(x)
        if invariance.required():  # The library would choose its algorithm by the number of tokens.
            return self._in_order(x, activation)
        out = torch.nn.functional.linear(x, self.weight, self.bias)
        return activated(out, activation, self.gated)

    def _in_order(self, x: Tensor, activation: Activation) -> Tensor:
        """By either of two kernels, in which the first-start check has found the same bits."""
        if len(x) > MOST_OWN_TOKENS and self._suits_cutlass(x):
            return activated(cutlass_matmul(x, self.weight), activation, self.gated)
        out, function = new_rows(x, self.out_features), native_activation(activation)
        _C.dense_matmul(out, x, self.weight, self.bias, function, self.gated)
        return out

    def _suits_cutlass(self, x: Tensor) -> bool:
        sizes = *self.weight.shape, x.stride(0), x.storage_offset()
        plain = self.bias is None and x.itemsize == 2 and not any(size % 8 for size in sizes)
        return plain and has_hopper_kernel("cutlass_matmul", x.device)

    @property
    def gpu_kernel(self) -> GpuKernel | None:
        return GpuKernel("dense_matmul", "plain") if invariance.required() else None

    def tensors(self) -> list[Tensor]:
        return present(self.weight, self.bias)

    def embed(self, out: Tensor, ids: Tensor, scale: float, accumulate: bool) -> None:
        if self.gated:
            return super().embed(out, ids, scale, accumulate)
        return _C.embed(out, self.weight, ids, scale, accumulate, _C.Encoding.plain)
