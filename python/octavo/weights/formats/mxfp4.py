"""`quant_method: mxfp4`: gpt-oss's experts, as 4-bit floats with a power of two for each 32."""

from typing import Any

import msgspec
import torch

from octavo import ops
from octavo.weights.formats.base import Format, Module, matches, parse
from octavo.weights.formats.fp4 import GROUP_SIZES, MXFP4, check_exponents
from octavo.weights.rounding import Scheme

_BLOCK = GROUP_SIZES[MXFP4]


class _Config(msgspec.Struct):
    modules_to_not_convert: list[str] | None = None


class Mxfp4(Format):
    """`quant_method: mxfp4`, which applies to routed experts alone."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._ignored = parse(values, _Config).modules_to_not_convert or []

    def scheme(self, module: str) -> Scheme | None:
        if ".experts." not in module or any(matches(rf"{p}\.", module) for p in self._ignored):
            return None
        return MXFP4

    def read(self, module: Module) -> ops.Weight | None:
        if not module.has("blocks"):
            return None
        self.scheme_of(module, "blocks")
        if module.columns % _BLOCK:
            raise module.error("blocks", f"cannot have {module.columns} columns in blocks of 32")
        shape = module.rows, module.columns // _BLOCK
        codes = module.read("blocks", [torch.uint8], *shape, _BLOCK // 2)
        exponents = module.read("scales", [torch.uint8], *shape)
        check_exponents(module, "scales", exponents)
        return ops.BlockWeight.from_mxfp4(codes.flatten(1), exponents)
