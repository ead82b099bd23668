"""A GGUF model: its file and perhaps a projector, as a config and tensors of transformers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from octavo.weights.gguf.architectures import translate
from octavo.weights.gguf.errors import GgufError, damaged
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.generation import generation_config, pooling_files
from octavo.weights.gguf.header import FLOAT_TYPES
from octavo.weights.gguf.projectors import PROJECTORS, project
from octavo.weights.gguf.tables import Source, Translation, sources

_AUDIO = "a.", "mm.a."  # A projector may also hold an encoder of speech, which is not run.


class GgufModel:
    """A language model's file, and the projector that lets it take images."""

    def __init__(self, file: GgufFile) -> None:
        self.paths = list(file.paths)
        """Every file that has weights of the model, its projector too."""
        self.file = file
        self._tower: tuple[GgufFile, Translation] | None = None
        with _blaming(file):
            self._decoder = translate(file)

    @property
    def may_take_images(self) -> bool:
        return any(self.file.architecture in suited for _, suited in PROJECTORS.values())

    def add_projector(self, path: Path, required: bool) -> None:
        """Unless it is `required`, a projector that cannot be used leaves a model for text."""
        try:
            with _blaming(projector := GgufFile([path])):
                self._decoder, tower = project(self.file, self._decoder, projector)
            self._tower = projector, tower
            self.paths.append(path)
        except GgufError as error:
            if required:
                raise
            _warn_once(f"the model will take no images: {error}")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The contents of the JSON files that transformers would have, by name."""
        with _blaming(self.file):
            files = {
                "config.json": self._storage() | self._decoder.config,
                "generation_config.json": generation_config(self.file),
                **pooling_files(self.file),
            }
        return files | ({"preprocessor_config.json": self._tower[1].config} if self._tower else {})

    def tensors(self, experts: int | None = None) -> dict[str, Source]:
        """The tensors by the names that the model's family reads. See `sources` for `experts`."""
        # Blocks that predict further tokens may follow the model's own.
        layers = self.file[".block_count"] - self.file.get(".nextn_predict_layers", 0)
        tower = sources(*self._tower) if self._tower else {}
        tower = {name: each for name, each in tower.items() if not name.startswith(_AUDIO)}
        return sources(self.file, self._decoder, layers, experts) | tower

    def _storage(self) -> dict[str, Any]:
        """What a config says of how the weights are stored."""
        types = {name: each.type for name, each in self.tensors(experts=1).items()}
        blocks = {n.removesuffix(".weight"): t for n, t in types.items() if t not in FLOAT_TYPES}
        if blocks:
            return {"quantization_config": {"quant_method": "gguf", "types": blocks}}
        is_half = self.file.tensors["token_embd.weight"].type == "F16"
        return {"dtype": "float16"} if is_half else {}


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("octavo").warning(message)


@contextmanager
def _blaming(file: GgufFile) -> Iterator[None]:
    """Settings may have any type and value, and there are too many to check each."""
    try:
        yield
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise damaged(file, f"its settings make no sense: {error}") from None
