"""A GGUF model: its file and perhaps a projector, as a config and tensors of transformers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from octavo.weights.gguf.architectures import translate
from octavo.weights.gguf.errors import GgufError, damaged
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.generation import generation_config, pooling_files
from octavo.weights.gguf.header import FLOAT_TYPES
from octavo.weights.gguf.tables import Source, sources

_logger = logging.getLogger("octavo")


class GgufModel:
    """A language model's file, and the projector that lets it take images."""

    def __init__(self, file: GgufFile) -> None:
        self.paths = list(file.paths)
        """Every file that has weights of the model, its projector too."""
        self.file = file
        with _blaming(file):
            self._text = translate(file)
            self._layers = file[".block_count"] - file.get(".nextn_predict_layers", 0)

    may_take_images = False

    def add_projector(self, path: object, required: bool) -> None:
        raise GgufError(f"Octavo does not read the projector {path}; leave mmproj out")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of the JSON files that transformers would have, by name."""
        config = dict(self._text.config)
        with _blaming(self.file):
            types = {name: each.type for name, each in self.tensors(experts=1).items()}
        blocks = {n.removesuffix(".weight"): t for n, t in types.items() if t not in FLOAT_TYPES}
        if blocks:
            config["quantization_config"] = {"quant_method": "gguf", "types": blocks}
        config.setdefault("dtype", "float16" if not blocks and "F16" in types.values() else None)
        generation = generation_config(self.file)
        return {"config.json": config, "generation_config.json": generation} | pooling_files(
            self.file
        )

    def tensors(self, experts: int | None = None) -> dict[str, Source]:
        """The tensors by the names that the model's family reads."""
        return sources(self.file, self._text, self._layers, experts)


@contextmanager
def _blaming(file: GgufFile) -> Iterator[None]:
    """Settings may have any type and value, and there are too many to check each."""
    try:
        yield
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(file, f"its settings make no sense: {error}") from None
