"""AWQ's GEMM layout: codes and zero points both packed along the outputs, interleaved."""

from typing import Any, Literal

import msgspec
from torch import Tensor

from octavo import ops
from octavo.weights.formats.base import Format, Module, grouped, parse, unpack, word_count
from octavo.weights.rounding import Scheme

_SIDE_FILE_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(msgspec.Struct):
    bits: Literal[4]
    group_size: int
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    zero_point: bool = True
    modules_to_not_convert: list[str] | None = None


class Awq(Format):
    def __init__(self, values: dict[str, Any]) -> None:
        self._config = parse({_SIDE_FILE_KEYS.get(k, k): v for k, v in values.items()}, _Config)

    def scheme(self, module: str) -> Scheme | None:
        config = self._config
        if any(fragment in module for fragment in config.modules_to_not_convert or ()):
            return None
        size = config.group_size if config.group_size > 0 else None
        return Scheme("grouped", 4, size, symmetric=not config.zero_point)

    def read(self, module: Module) -> ops.Weight | None:
        if module.has("weight") and not module.has("qweight"):
            return None
        scheme = self.scheme_of(module, "qweight")
        groups = -(-module.columns // scheme.group_size_in(module.columns))
        values, zeros = (
            _by_output(module, "qweight", module.columns),
            _by_output(module, "qzeros", groups),
        )
        return grouped(values, module.scales("scales", groups, module.rows).T, zeros, scheme)


def _by_output(module: Module, suffix: str, height: int) -> Tensor:
    """A word holds its four even outputs, then its four odd ones."""
    words = word_count(module.rows, 4)
    fields = unpack(module.words(suffix, height, words), 4, 8 * words)
    return fields.view(height, words, 2, 4).permute(1, 3, 2, 0).reshape(-1, height)[: module.rows]
