"""Typed wrappers of the native kernels. `octavo.ops.reference` has each one in plain torch."""

from octavo.ops.attention import KVCache, attention, copy_pages, rotate_and_cache
from octavo.ops.devices import build_backend, gpu_architectures, gpu_processors, is_gpu
from octavo.ops.inputs import InputFormat, QuantizedRows, Rows, norm_and_quantize, quantize
from octavo.ops.levels import cpu_level, cpu_levels, set_cpu_level
from octavo.ops.matmul import (
    Packed,
    PackedLinear,
    input_format,
    linear,
    linear_and_quantize,
    pack_linear,
)
from octavo.ops.moe import PackedExperts, fused_moe, pack_experts
from octavo.ops.quantized import (
    Fp8Weight,
    GroupedWeight,
    InputScaling,
    Int8Weight,
    QuantizedWeight,
    Weight,
    can_concatenate,
    concatenate,
    dequantize,
)
from octavo.ops.routing import MAX_EXPERTS, Blocks, Routing, moe_align_block_size, topk_softmax
from octavo.ops.rowwise import Activation, activate, copy, embed, norm
from octavo.ops.sampling import Logprobs, logprobs, penalize, sample
from octavo.ops.scaled import cutlass_scaled_mm, has_scaled_mm

__all__ = [
    "MAX_EXPERTS",
    "Activation",
    "Blocks",
    "Fp8Weight",
    "GroupedWeight",
    "InputFormat",
    "InputScaling",
    "Int8Weight",
    "KVCache",
    "Logprobs",
    "Packed",
    "PackedExperts",
    "PackedLinear",
    "QuantizedRows",
    "QuantizedWeight",
    "Routing",
    "Rows",
    "Weight",
    "activate",
    "attention",
    "build_backend",
    "can_concatenate",
    "concatenate",
    "copy",
    "copy_pages",
    "cpu_level",
    "cpu_levels",
    "cutlass_scaled_mm",
    "dequantize",
    "embed",
    "fused_moe",
    "gpu_architectures",
    "gpu_processors",
    "has_scaled_mm",
    "input_format",
    "is_gpu",
    "linear",
    "linear_and_quantize",
    "logprobs",
    "moe_align_block_size",
    "norm",
    "norm_and_quantize",
    "pack_experts",
    "pack_linear",
    "penalize",
    "quantize",
    "rotate_and_cache",
    "sample",
    "set_cpu_level",
    "topk_softmax",
]
