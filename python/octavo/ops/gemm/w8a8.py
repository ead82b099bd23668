"""Products of 8-bit weights and 8-bit inputs on a GPU, by CUTLASS."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.ops.gemm.hopper import split_kind, split_options
from octavo.ops.gemm.packed import GpuKernel, PackedLinear, present
from octavo.ops.quant.inputs import (
    InputFormat,
    QuantizedRows,
    Rows,
    empty_scales,
    quantize,
)
from octavo.ops.quant.weights import QuantizedWeight
from octavo.ops.rowwise import Activation, activated
from octavo.ops.runtime import choices, fallbacks
from octavo.ops.runtime.devices import gpu_processors
from octavo.ops.runtime.native import _C

# Stream-K parks the accumulators of the blocks in flight: at most a processor's registers, and
# a few flags.
_WORKSPACE_PER_PROCESSOR = 260 << 10


def has_scaled_mm(device: torch.device, dtype: torch.dtype, *, block_scales: bool = False) -> bool:
    """Whether this build has a CUTLASS kernel for int8 or float8_e4m3fn on `device`."""
    return _C.has_scaled_matmul(device.index or 0, dtype == torch.int8, block_scales)


def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    parts: int | None = None,
) -> Tensor:
    """`(scale_a * a) @ (scale_b * b) + bias`, in float16 or bfloat16.

    `a` is `[M, K]` and `b` is a column-major `[K, N]`, both int8 or both float8_e4m3fn. 16 divides
    K, and 8 divides N. Scales are float32: one for the tensor, or one for each row of `a` or column
    of `b`. FP8 on Hopper also takes blocks: `[M, K / 128]` and `[K / 128, N / 128]`.

    `parts` overrides the choice among `split_options`.
    """
    if a.ndim != 2 or b.ndim != 2:
        raise ValueError(f"a and b must be matrices, not {list(a.shape)} and {list(b.shape)}")
    by_block = scale_a.ndim == 2 and scale_a.shape[1] > 1
    if by_block:
        if scale_a.stride(0) != 1 or scale_a.stride(1) % 4:
            scale_a = empty_scales(scale_a, scale_a.shape[1]).copy_(scale_a)
        scale_b = scale_b.contiguous().T
    else:
        scale_a, scale_b = _one_each(scale_a, len(a)), _one_each(scale_b, b.shape[1])
    out = a.new_empty(len(a), b.shape[1], dtype=out_dtype)
    workspace = a.new_empty(_WORKSPACE_PER_PROCESSOR * gpu_processors(a.device), dtype=torch.uint8)
    bias = None if bias is None else bias.float()
    arguments = out, a, b.T, scale_a, scale_b, bias, workspace
    if parts is None:
        options = split_options(len(a), b.T, by_block)
        parts = choices.choose(split_kind(b.T, by_block), len(a), options)
    if parts:
        sums = torch.int32 if a.dtype == torch.int8 else torch.float32
        _C.split_matmul(*arguments, out.new_empty(parts, *out.shape, dtype=sums))
    else:
        _C.scaled_matmul(*arguments)
    return out


@dataclass(frozen=True)
class W8A8Linear(PackedLinear):
    """A GPU linear layer whose weights and inputs are both int8, or both FP8."""

    weight: Tensor
    scales: Tensor
    """The weight's scales, as `cutlass_scaled_mm` takes them."""
    bias: Tensor | None
    inputs: InputFormat
    parts: int | None = None
    """As in `cutlass_scaled_mm`."""

    @staticmethod
    def pack(weight: QuantizedWeight, bias: Tensor | None, gated: bool) -> "W8A8Linear | None":
        """Returns None if no kernel takes this weight with the inputs that it asks for."""
        operands, (rows, depth) = weight.to_w8a8(), weight.shape
        outputs = rows // (2 if gated else 1)
        if not operands or depth % 16 or outputs % 16 or fallbacks.is_withdrawn("scaled_matmul"):
            return None
        values, scales, inputs = operands
        if not has_scaled_mm(weight.device, inputs.dtype, block_scales=inputs.by_block):
            return None
        if bias is not None:
            bias = bias.to(weight.device, torch.float32)
        if inputs.scale and inputs.zero_point:  # Its effect is the same for every token.
            sums = values.sum(1, dtype=torch.int32) * scales[:, 0]
            bias = (0 if bias is None else bias) - inputs.scale * inputs.zero_point * sums
        tensors = values.contiguous(), scales.T.contiguous(), bias
        return W8A8Linear(depth, outputs, gated, *tensors, inputs)

    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        return activated(self._product(x), activation, self.gated)

    def quantized_outputs(
        self, x: Rows, activation: Activation, into: InputFormat
    ) -> QuantizedRows:
        return quantize(self._product(x), into, activation, gated=self.gated)

    def tensors(self) -> list[Tensor]:
        return present(self.weight, self.scales, self.bias)

    @property
    def input_format(self) -> InputFormat:
        return self.inputs

    @property
    def gpu_kernel(self) -> GpuKernel:
        fp8 = "fp8-block" if self.inputs.by_block else "fp8"
        return GpuKernel("scaled_matmul", "int8" if self.inputs.dtype == torch.int8 else fp8)

    def _product(self, x: Rows) -> Tensor:
        """The outputs before the activation."""
        if isinstance(x, Tensor):
            x = quantize(x, self.inputs)
        elif x.format != self.inputs:
            raise ValueError(f"x is quantised as {x.format}, but the layer takes {self.inputs}")
        narrow = torch.bfloat16 if x.dtype == torch.float32 else x.dtype
        operands = x.values, self.weight.T, x.scales, self.scales
        return cutlass_scaled_mm(*operands, narrow, self.bias, self.parts).to(x.dtype)


def _one_each(scales: Tensor, count: int) -> Tensor:
    scales = scales.reshape(-1, 1)
    return (scales.expand(count, 1) if len(scales) == 1 else scales).contiguous()
