"""The tensors of NVFP4 and MXFP4, which every writer lays out alike and names in its own way.

Inputs are not rounded to four bits, so the scales that checkpoints have for them are not needed.
"""

import torch
from torch import Tensor

from octavo import ops
from octavo.weights.formats.base import Module
from octavo.weights.rounding import Scheme

NVFP4, MXFP4 = Scheme.of_blocks("NVFP4"), Scheme.of_blocks("MXFP4")
GROUP_SIZES = {NVFP4: 16, MXFP4: 32}
CODES = torch.uint8, torch.int8
"""The types in which pairs of codes are stored."""

_NAN_EXPONENT = 255
_NAN_E4M3 = 0x7F


def read_nvfp4(module: Module, codes: str, factor: Tensor) -> ops.BlockWeight:
    """The weight `codes * weight_scale * factor`, where `codes` is a tensor's suffix."""
    scales = _scales(module, "weight_scale", NVFP4, torch.float8_e4m3fn)
    if scales.view(torch.uint8).max() >= _NAN_E4M3:
        raise module.error("weight_scale", "holds a scale that is negative or NaN")
    return ops.BlockWeight.from_nvfp4(_codes(module, codes), scales, factor)


def read_mxfp4(module: Module, codes: str, scales: str = "weight_scale") -> ops.BlockWeight:
    """The weight `codes * 2 ** (scales - 127)`."""
    exponents = _scales(module, scales, MXFP4, torch.uint8, torch.float8_e8m0fnu)
    check_exponents(module, scales, exponents)
    return ops.BlockWeight.from_mxfp4(_codes(module, codes), exponents)


def check_exponents(module: Module, suffix: str, exponents: Tensor) -> None:
    if exponents.view(torch.uint8).max() == _NAN_EXPONENT:
        raise module.error(suffix, "holds NaN")


def _codes(module: Module, suffix: str) -> Tensor:
    return module.read(suffix, CODES, module.rows, module.columns // 2).view(torch.uint8)


def _scales(module: Module, suffix: str, scheme: Scheme, *dtypes: torch.dtype) -> Tensor:
    size = GROUP_SIZES[scheme]
    if module.columns % size:
        raise module.error(suffix, f"cannot put {module.columns} columns in {size}s")
    return module.read(suffix, dtypes, module.rows, module.columns // size)
