"""NVIDIA's Model Optimizer: FP8, NVFP4 and MXFP4, throughout a model or by layer."""

from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

import msgspec

from octavo import ops
from octavo.weights.formats import fp4
from octavo.weights.formats.base import FLOATS, Module, parse, refused
from octavo.weights.formats.fp8 import Fp8
from octavo.weights.rounding import Scheme

_FOUR_BITS = {
    **dict.fromkeys(["NVFP4", "W4A16_NVFP4"], fp4.NVFP4),
    **dict.fromkeys(["MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"], fp4.MXFP4),
}


class _Algorithm(msgspec.Struct):
    quant_algo: str | None
    group_size: int | None = None


class _Config(_Algorithm):
    exclude_modules: list[str] = []
    ignore: list[str] = []
    quantized_layers: dict[str, _Algorithm] = {}


class ModelOpt(Fp8):
    """`quant_method: modelopt`. Its FP8 is `quant_method: fp8` with static scales for tensors."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__({"activation_scheme": "static"})
        config = parse(values.get("quantization", values), _Config)  # The side file nests it.
        self._excluded = config.exclude_modules + config.ignore
        is_mixed = config.quant_algo == "MIXED_PRECISION"
        layers = config.quantized_layers if is_mixed else {}
        self._by_layer = {name: self._scheme_for(each) for name, each in layers.items()}
        self._default = None if is_mixed else self._scheme_for(config)

    def scheme(self, module: str) -> Scheme | None:
        def excluded(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in self._excluded)

        names = self.names_of(module)
        # One entry may stand for all the experts of a block.
        owners = (owner for name in names for owner in _with_parents(name))
        if listed := next((name for name in owners if name in self._by_layer), None):
            return self._by_layer[listed]
        return None if names.left_out(excluded) else self._default

    def read(self, module: Module) -> ops.Weight | None:
        if not module.has("weight") or module.peek("weight").dtype in FLOATS:
            return None
        scheme = self.scheme_of(module, "weight")
        if scheme.kind == "fp8":
            return super().read(module)
        module.skip("input_scale")
        if scheme == fp4.MXFP4:
            return fp4.read_mxfp4(module, "weight")
        return fp4.read_nvfp4(module, "weight", module.scales("weight_scale_2"))

    def _scheme_for(self, algorithm: _Algorithm) -> Scheme | None:
        name, size = algorithm.quant_algo, algorithm.group_size
        if name is None:  # Only the KV cache was calibrated.
            return None
        if name == "FP8":
            return self._scheme
        if name not in _FOUR_BITS:
            raise refused(f"ModelOpt's quant_algo {name!r}")
        if size and size != fp4.GROUP_SIZES[_FOUR_BITS[name]]:
            raise refused(f"{name} in groups of {size}")
        return _FOUR_BITS[name]


def _with_parents(module: str) -> list[str]:
    """A module's name, and then those of the modules that hold it."""
    return list(accumulate(module.split("."), "{}.{}".format))[::-1]
