"""NVIDIA's Model Optimizer: its FP8, which is `quant_method: fp8` under another config."""

from fnmatch import fnmatchcase
from typing import Any

import msgspec

from octavo.weights.formats.base import parse, refused
from octavo.weights.formats.fp8 import Fp8
from octavo.weights.rounding import Scheme


class _Config(msgspec.Struct):
    quant_algo: str | None
    exclude_modules: list[str] = []
    ignore: list[str] = []


class ModelOpt(Fp8):
    """`quant_method: modelopt`: e4m3 weights and inputs, each with a scale for the tensor."""

    def __init__(self, values: dict[str, Any]) -> None:
        config = parse(values.get("quantization", values), _Config)  # The side file nests it.
        if config.quant_algo not in ("FP8", None):
            raise refused(f"ModelOpt's quant_algo {config.quant_algo!r}")
        super().__init__({"activation_scheme": "static"})
        # With no algorithm, only the KV cache was calibrated.
        self._excluded = config.exclude_modules + config.ignore if config.quant_algo else ["*"]

    def scheme(self, module: str) -> Scheme | None:
        def excluded(name: str) -> bool:
            return any(fnmatchcase(name, pattern) for pattern in self._excluded)

        return None if self.names_of(module).left_out(excluded) else self._scheme
