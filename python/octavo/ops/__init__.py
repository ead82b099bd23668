"""Typed wrappers of the native kernels. `octavo.ops.reference` has each one in plain torch.

The names in `__all__` are public. The others are for the rest of Octavo, and may change.
"""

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
from octavo.ops.gated_streams import add_to_streams, gated_sum, inject_value, norm_streams
from octavo.ops.gemm.matmul import linear, linear_and_quantize, pack_linear
from octavo.ops.gemm.w8a8 import has_scaled_mm
from octavo.ops.latent import grouped_linear, pack_grouped, rotate_rows
from octavo.ops.lora import AdapterBank, lora_expand, lora_lookup, lora_shrink
from octavo.ops.moe.experts import ClampedSwiGLU, fused_moe, pack_experts
from octavo.ops.moe.routing import topk_sigmoid, topk_softplus
from octavo.ops.moe.summing import sum_experts
from octavo.ops.ngrams import gather_rows, hash_ngrams
from octavo.ops.pooling import pool_groups
from octavo.ops.quant.inputs import norm_and_quantize, quantize
from octavo.ops.quant.scaled import Fp8Weight, GroupedWeight, Int8Weight
from octavo.ops.recurrent import causal_conv, gated_delta_rule, mamba2_scan
from octavo.ops.rowwise import activate, apply_gate, clamped_swiglu, copy, gated_norm, norm
from octavo.ops.sampling import logprobs, penalize, sample
from octavo.ops.sparse import RowSource, Selection, attend_rows, select_entries
from octavo.ops.split_norm import mean_squares, norm_by_squares
from octavo.ops.streams import collapse_streams, read_streams, write_streams

# isort: split
from octavo.ops.fused import NormWeights as NormWeights
from octavo.ops.fused import add_normed as add_normed
from octavo.ops.fused import gate_rows as gate_rows
from octavo.ops.fused import sandwich_norm as sandwich_norm
from octavo.ops.gemm.packed import PackedLinear as PackedLinear
from octavo.ops.latent import PackedGroups as PackedGroups
from octavo.ops.lora import Segments as Segments
from octavo.ops.moe.routing import MAX_EXPERTS as MAX_EXPERTS
from octavo.ops.moe.routing import Routing as Routing
from octavo.ops.ngrams import NGRAM_LENGTHS as NGRAM_LENGTHS
from octavo.ops.quant.blocks import BLOCK_TYPES as BLOCK_TYPES
from octavo.ops.quant.blocks import BlockWeight as BlockWeight
from octavo.ops.quant.inputs import InputFormat as InputFormat
from octavo.ops.quant.inputs import QuantizedRows as QuantizedRows
from octavo.ops.quant.inputs import Rows as Rows
from octavo.ops.quant.scaled import InputScaling as InputScaling
from octavo.ops.quant.weights import QuantizedWeight as QuantizedWeight
from octavo.ops.quant.weights import Weight as Weight
from octavo.ops.quant.weights import can_concatenate as can_concatenate
from octavo.ops.quant.weights import concatenate as concatenate
from octavo.ops.quant.weights import dequantize as dequantize
from octavo.ops.recurrent import CONV_TAPS as CONV_TAPS
from octavo.ops.recurrent import MAX_KEY_SIZE as MAX_KEY_SIZE
from octavo.ops.rowwise import Activation as Activation
from octavo.ops.runtime.devices import build_backend as build_backend
from octavo.ops.runtime.devices import gpu_architectures as gpu_architectures
from octavo.ops.runtime.devices import gpu_processors as gpu_processors
from octavo.ops.runtime.devices import is_gpu as is_gpu
from octavo.ops.runtime.levels import cpu_level as cpu_level
from octavo.ops.runtime.levels import cpu_levels as cpu_levels
from octavo.ops.runtime.levels import set_cpu_level as set_cpu_level
from octavo.ops.streams import MAX_STREAMS as MAX_STREAMS
from octavo.ops.streams import STREAM_UNIT as STREAM_UNIT

__all__ = [
    "AdapterBank",
    "ClampedSwiGLU",
    "Fp8Weight",
    "GroupedWeight",
    "Int8Weight",
    "KVCache",
    "RowSource",
    "Selection",
    "activate",
    "add_to_streams",
    "allocate_kv_cache",
    "allocate_swap_space",
    "apply_gate",
    "attend_rows",
    "attention",
    "causal_conv",
    "clamped_swiglu",
    "collapse_streams",
    "copy",
    "copy_blocks",
    "copy_pages",
    "cutlass_scaled_mm",
    "embed",
    "fused_add_rms_norm",
    "fused_moe",
    "gated_delta_rule",
    "gated_norm",
    "gated_sum",
    "gather_rows",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "grouped_linear",
    "has_scaled_mm",
    "hash_ngrams",
    "inject_value",
    "linear",
    "linear_and_quantize",
    "logprobs",
    "lora_expand",
    "lora_lookup",
    "lora_shrink",
    "mamba2_scan",
    "mean_squares",
    "moe_align_block_size",
    "norm",
    "norm_and_quantize",
    "norm_by_squares",
    "norm_streams",
    "pack_experts",
    "pack_grouped",
    "pack_linear",
    "paged_attention",
    "penalize",
    "pool_groups",
    "quantize",
    "read_streams",
    "reshape_and_cache",
    "rms_norm",
    "rotary_embedding",
    "rotate_and_cache",
    "rotate_rows",
    "sample",
    "scaled_fp8_quant",
    "scaled_int8_quant",
    "select_entries",
    "silu_and_mul",
    "sum_experts",
    "swap_blocks",
    "topk_sigmoid",
    "topk_softmax",
    "topk_softplus",
    "write_streams",
]
