"""Typed wrappers of the native kernels. `octavo.ops.reference` has each one in plain torch."""

from octavo.ops.attention import KVCache, attention, copy_pages, rotate_and_cache
from octavo.ops.compat.cache import (
    allocate_kv_cache,
    allocate_swap_space,
    copy_blocks,
    paged_attention,
    reshape_and_cache,
    swap_blocks,
)
from octavo.ops.compat.experts import moe_align_block_size, topk_softmax
from octavo.ops.compat.layers import (
    fused_add_rms_norm,
    gelu_and_mul,
    gelu_tanh_and_mul,
    rms_norm,
    rotary_embedding,
    silu_and_mul,
)
from octavo.ops.compat.quantization import cutlass_scaled_mm, scaled_fp8_quant, scaled_int8_quant
from octavo.ops.embedding import embed
from octavo.ops.gemm.matmul import linear, linear_and_quantize, pack_linear
from octavo.ops.gemm.packed import PackedLinear
from octavo.ops.gemm.w8a8 import has_scaled_mm
from octavo.ops.lora import AdapterBank, Segments, lora_expand, lora_lookup, lora_shrink
from octavo.ops.moe.experts import PackedExperts, fused_moe, pack_experts
from octavo.ops.moe.routing import MAX_EXPERTS, Blocks, Routing
from octavo.ops.quant.inputs import InputFormat, QuantizedRows, Rows, norm_and_quantize, quantize
from octavo.ops.quant.scaled import Fp8Weight, GroupedWeight, InputScaling, Int8Weight
from octavo.ops.quant.weights import (
    QuantizedWeight,
    Weight,
    can_concatenate,
    concatenate,
    dequantize,
)
from octavo.ops.rowwise import Activation, activate, copy, norm
from octavo.ops.runtime.devices import build_backend, gpu_architectures, gpu_processors, is_gpu
from octavo.ops.runtime.levels import cpu_level, cpu_levels, set_cpu_level
from octavo.ops.sampling import Logprobs, logprobs, penalize, sample

__all__ = [
    "MAX_EXPERTS",
    "Activation",
    "AdapterBank",
    "Blocks",
    "Fp8Weight",
    "GroupedWeight",
    "InputFormat",
    "InputScaling",
    "Int8Weight",
    "KVCache",
    "Logprobs",
    "PackedExperts",
    "PackedLinear",
    "QuantizedRows",
    "QuantizedWeight",
    "Routing",
    "Rows",
    "Segments",
    "Weight",
    "activate",
    "allocate_kv_cache",
    "allocate_swap_space",
    "attention",
    "build_backend",
    "can_concatenate",
    "concatenate",
    "copy",
    "copy_blocks",
    "copy_pages",
    "cpu_level",
    "cpu_levels",
    "cutlass_scaled_mm",
    "dequantize",
    "embed",
    "fused_add_rms_norm",
    "fused_moe",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gpu_architectures",
    "gpu_processors",
    "has_scaled_mm",
    "is_gpu",
    "linear",
    "linear_and_quantize",
    "logprobs",
    "lora_expand",
    "lora_lookup",
    "lora_shrink",
    "moe_align_block_size",
    "norm",
    "norm_and_quantize",
    "pack_experts",
    "pack_linear",
    "paged_attention",
    "penalize",
    "quantize",
    "reshape_and_cache",
    "rms_norm",
    "rotary_embedding",
    "rotate_and_cache",
    "sample",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "set_cpu_level",
    "silu_and_mul",
    "swap_blocks",
    "topk_softmax",
]
