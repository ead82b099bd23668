"""GPTQ: codes packed along the inputs, zero points along the outputs."""

from dataclasses import replace
from functools import partial
from typing import Any, Literal

import msgspec
from torch import Tensor

from octavo import ops
from octavo.weights.formats import marlin24
from octavo.weights.formats.base import (
    Format,
    Module,
    grouped,
    matches,
    parse,
    refused,
    unpack,
    word_count,
)
from octavo.weights.rounding import Scheme

_Layout = Literal["gptq", "gptq_v2", "marlin_24"]


class _Config(msgspec.Struct):
    bits: Literal[4, 8]
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: _Layout | None = None
    format: _Layout | None = None
    is_marlin_format: bool = False
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, dict[str, Any] | bool] | None = None
    meta: dict[str, Any] | None = None


class Gptq(Format):
    """`quant_method: gptq`: 4- or 8-bit weights in groups, perhaps in act-order or 2:4."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values
        self._config = config = parse(values, _Config)
        if config.is_marlin_format:
            raise refused("GPTQ with is_marlin_format")
        self._layout = config.checkpoint_format or config.format or "gptq"

    def scheme(self, module: str) -> Scheme | None:
        if (config := self._config_of(module)) is None:
            return None
        size = config.group_size if config.group_size > 0 else None
        scheme = Scheme("grouped", config.bits, size, symmetric=config.sym)
        return (
            replace(scheme, symmetric=True, sparse=True) if self._layout == "marlin_24" else scheme
        )

    def read(self, module: Module) -> ops.Weight | None:
        codes = "B_24" if self._layout == "marlin_24" else "qweight"
        if module.has("weight") and not module.has(codes):
            return None
        scheme = self.scheme_of(module, codes)
        module.drop_zeros("bias")
        if scheme.sparse:
            module.drop_zeros("workspace")
            return marlin24.read(module, scheme, "B_24", "B_meta", "s")

        rows, columns, bits = module.rows, module.columns, scheme.bits
        size = scheme.group_size_in(columns)
        groups = -(-columns // size)
        values = unpack(module.words("qweight", word_count(columns, bits), rows).T, bits, columns)
        zeros = self._zeros(module.words("qzeros", groups, word_count(rows, bits)), bits, rows)
        config = self._config_of(module.name)
        if config and config.desc_act and not config.static_groups and groups > 1:
            module.peek("g_idx")  # Act-order weights cannot be read without it.
        index = module.group_index("g_idx", size)
        return grouped(values, module.scales("scales", groups, rows).T, zeros.T, scheme, index)

    def _config_of(self, module: str) -> _Config | None:
        for pattern, overrides in (self._config.dynamic or {}).items():
            hits = partial(matches, pattern.removeprefix("-:").removeprefix("+:"))
            if pattern.startswith("-:") or not isinstance(overrides, dict):
                if self.names_of(module).left_out(hits):
                    return None
            elif any(map(hits, self.names_of(module))):
                return parse(self._values | overrides, _Config)
        return self._config

    def _zeros(self, words: Tensor, bits: int, rows: int) -> Tensor:
        """Unpack zero points. Version 1 stores each less one, and its two writers differ on -1."""
        if self._layout == "gptq_v2":
            return unpack(words, bits, rows)
        if "gptqmodel" in str((self._config.meta or {}).get("quantizer")):
            return unpack(words + (0x11111111 if bits == 4 else 0x01010101), bits, rows)
        return (unpack(words, bits, rows) + 1) & (2**bits - 1)
