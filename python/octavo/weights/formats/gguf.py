"""The types of a GGUF file's matrices. Its checkpoint hands over canonical weights by itself."""

from typing import Any

from octavo import ops
from octavo.weights.formats.base import Format, Module, parse, refused
from octavo.weights.rounding import Scheme


class Gguf(Format):
    """`types` in the config has the type of each module that is not stored as floats."""

    covers_every_role = True

    def __init__(self, values: dict[str, Any]) -> None:
        self._types = parse(values.get("types", {}), dict[str, str])
        for unknown in set(self._types.values()) - ops.BLOCK_TYPES.keys():
            raise refused(f"the GGUF type {unknown}")

    def scheme(self, module: str) -> Scheme | None:
        return Scheme.of_blocks(self._types[module]) if module in self._types else None

    def read(self, module: Module) -> ops.Weight | None:
        return None
