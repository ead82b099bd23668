"""`quant_method: fp8`: e4m3 weights with a scale for the tensor, or for each block.

DeepSeek-V4 has routed experts of 4-bit floats beside those.
"""

from dataclasses import replace
from typing import Any, Literal

import msgspec
import torch

from octavo import ops
from octavo.core.validation import Positive
from octavo.weights.formats import fp4
from octavo.weights.formats.base import FLOATS, Format, Module, parse
from octavo.weights.rounding import Scheme


class _Config(msgspec.Struct):
    activation_scheme: Literal["static", "dynamic"] = "dynamic"
    weight_block_size: tuple[Positive, Positive] | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"
    weight_scale_semantics: None = None  # Where it is set, the same tensors mean something else.
    ignored_layers: list[str] | None = None
    modules_to_not_convert: list[str] | None = None
    expert_dtype: Literal["fp8", "fp4"] | None = None
    moe_quant_algo: Literal["NVFP4", "nvfp4"] | None = None


class Fp8(Format):
    """`quant_method: fp8`: e4m3 weights, with static or dynamic scales for their inputs."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._config = config = parse(values, _Config)
        self._ignored = (config.ignored_layers or []) + (config.modules_to_not_convert or [])
        rows, columns = config.weight_block_size or (1, None)
        inputs = ops.InputScaling(1.0 if config.activation_scheme == "static" else None)
        self._scheme = Scheme("fp8", group_size=columns, block_rows=rows, inputs=inputs)

    def scheme(self, module: str) -> Scheme | None:
        def ignored(name: str) -> bool:
            return any(f".{part}." in f".{name}." for part in self._ignored)

        if self.names_of(module).left_out(ignored):
            return None
        if ".experts." in module and self._config.moe_quant_algo:
            return fp4.NVFP4
        has_fp4 = ".experts." in module and self._config.expert_dtype == "fp4"
        return fp4.MXFP4 if has_fp4 else self._scheme

    def read(self, module: Module) -> ops.Weight | None:
        if not module.has("weight") or module.peek("weight").dtype in FLOATS:
            return None
        scheme = self.scheme_of(module, "weight")
        if ".experts." in module.name and module.peek("weight").dtype in fp4.CODES:
            return _fp4_expert(module)
        scheme = self._scheme if scheme.kind == "blocks" else scheme
        # Despite its name, a block's scale multiplies.
        name = "weight_scale_inv" if scheme.group_size else "weight_scale"
        weight = fp8_weight(
            module,
            module.read("weight", [torch.float8_e4m3fn], module.rows, module.columns),
            name,
            scheme,
        )
        if self._config.activation_scheme == "dynamic":
            return weight
        scale = module.divisors("act_scale" if module.has("act_scale") else "input_scale")
        return replace(weight, inputs=ops.InputScaling(float(scale)))


def _fp4_expert(module: Module) -> ops.BlockWeight:
    """The tensors tell the type, since older configs do not, and a draft head's may differ."""
    if not module.has("weight_scale_2"):
        return fp4.read_mxfp4(module, "weight", "weight_scale_inv")
    module.skip("input_scale")
    return fp4.read_nvfp4(module, "weight", module.scales("weight_scale_2"))


def fp8_weight(module: Module, values: torch.Tensor, scales: str, scheme: Scheme) -> ops.Fp8Weight:
    # Kernels widen by moving bits, which would turn NaN into a large number.
    if (values.view(torch.uint8) & 0x7F).max() == 0x7F:
        raise module.error("weight", "holds NaN")
    size = scheme.group_size_in(module.columns)
    if size % 32 and size < module.columns:
        raise module.error(scales, f"is for blocks {size} wide, which is not a multiple of 32")
    return ops.Fp8Weight(values, module.row_scales(scales, scheme), size, scheme.inputs)
