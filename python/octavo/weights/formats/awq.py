"""AWQ's GEMM layout: codes and zero points both packed along the outputs, interleaved."""

from typing import Any, Literal

import msgspec
from torch import Tensor

from octavo import ops
from octavo.weights.formats.base import Format, Module, grouped, parse, unpack, word_count
from octavo.weights.rounding import Scheme

_SIDE_FILE_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}
_AFTER_ACTIVATION = "c_proj", "dense_4h_to_h", "fc_out"


class _Config(msgspec.Struct):
    bits: Literal[4]
    group_size: int
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


class Awq(Format):
    """`quant_method: awq`: 4-bit weights in groups, with zero points."""

    def __init__(self, values: dict[str, Any]) -> None:
        config = parse({_SIDE_FILE_KEYS.get(k, k): v for k, v in values.items()}, _Config)
        size = config.group_size if config.group_size > 0 else None
        self._scheme = Scheme("grouped", 4, size, symmetric=not config.zero_point)
        self._ignored = config.modules_to_not_convert or []

    def scheme(self, module: str) -> Scheme | None:
        ignored = self.names_of(module).left_out(lambda n: any(part in n for part in self._ignored))
        return None if ignored else self._scheme

    def read(self, module: Module) -> ops.Weight | None:
        if module.has("weight") and not module.has("qweight"):
            return None
        weight, smoothing = self._grouped(module), _activation_scales(module)
        if smoothing is None or (smoothing == 1).all():
            return weight
        # No canonical weight has a scale for each input, and rounding again would add error.
        return weight.dequantize() / smoothing

    def _grouped(self, module: Module) -> ops.GroupedWeight:
        # Writers differ on whether to leave out "gate" is to leave out gate_proj, so the tensors
        # decide. With only one scheme, they cannot be misread.
        scheme = self._scheme
        groups = -(-module.columns // scheme.group_size_in(module.columns))
        values, zeros = (
            _by_output(module, "qweight", module.columns),
            _by_output(module, "qzeros", groups),
        )
        return grouped(values, module.scales("scales", groups, module.rows).T, zeros, scheme)


def _activation_scales(module: Module) -> Tensor | None:
    """The divisors of this layer's inputs, where AWQ could not fold them into an earlier layer."""
    mlp, _, name = module.name.rpartition(".")
    activation = Module(module.checkpoint, f"{mlp}.act")
    if name in _AFTER_ACTIVATION and activation.has("scales"):
        return activation.divisors("scales", module.columns)
    return None


def _by_output(module: Module, suffix: str, height: int) -> Tensor:
    """Unpack to `[outputs, height]`. A word holds four even outputs, then four odd ones."""
    words = word_count(module.rows, 4)
    fields = unpack(module.words(suffix, height, words), 4, 8 * words)
    return fields.view(height, words, 2, 4).permute(1, 3, 2, 0).reshape(-1, height)[: module.rows]
