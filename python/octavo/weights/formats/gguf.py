"""The types of a GGUF file's matrices. Its checkpoint hands over canonical weights by itself."""

from dataclasses import dataclass
from typing import Any

from octavo import ops
from octavo.weights.formats.base import Format, Module, parse, refused
from octavo.weights.rounding import Scheme


@dataclass(frozen=True)
class _Blocks(Scheme):
    """The size of a GGUF type. Its dummy weights are plain groups of about that size."""

    type: str = ""

    def bytes_of(self, rows: int, columns: int) -> int:
        weights, size = ops.BLOCK_TYPES[self.type]
        return rows * -(-columns // weights) * size


class Gguf(Format):
    """`types` in the config has the type of each module that is not stored as floats."""

    covers_every_role = True

    def __init__(self, values: dict[str, Any]) -> None:
        self._types = parse(values.get("types", {}), dict[str, str])
        for unknown in set(self._types.values()) - ops.BLOCK_TYPES.keys():
            raise refused(f"the GGUF type {unknown}")

    def scheme(self, module: str) -> Scheme | None:
        if (kind := self._types.get(module)) is None:
            return None
        weights, size = ops.BLOCK_TYPES[kind]
        return _Blocks("grouped", 4 if 8 * size < 6 * weights else 8, group_size=32, type=kind)

    def read(self, module: Module) -> ops.Weight | None:
        return None
