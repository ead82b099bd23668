"""Typed wrappers of the native kernels. `octavo.ops.reference` has each one in plain torch."""

from octavo.ops.attention import KVCache, attention, copy_pages, rotate_and_cache
from octavo.ops.devices import build_backend, gpu_architectures, gpu_processors, is_gpu
from octavo.ops.levels import cpu_level, cpu_levels, set_cpu_level
from octavo.ops.matmul import Packed, PackedLinear, linear, pack_linear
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
from octavo.ops.rowwise import Activation, activate, copy, embed, norm
from octavo.ops.sampling import Logprobs, logprobs, penalize, sample

__all__ = [
    "Activation",
    "Fp8Weight",
    "GroupedWeight",
    "InputScaling",
    "Int8Weight",
    "KVCache",
    "Logprobs",
    "Packed",
    "PackedLinear",
    "QuantizedWeight",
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
    "dequantize",
    "embed",
    "gpu_architectures",
    "gpu_processors",
    "is_gpu",
    "linear",
    "logprobs",
    "norm",
    "pack_linear",
    "penalize",
    "rotate_and_cache",
    "sample",
    "set_cpu_level",
]
