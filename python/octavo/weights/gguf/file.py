"""A GGUF file, joined from its splits: its settings, and its tensors as they are stored."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from octavo import ops
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.header import FLOAT_TYPES, Stored, read_header
from octavo.weights.mapped_file import MappedBytes


class GgufFile:
    """The file in `paths`, or its splits in order.

    `file[key]` is a setting that must exist. A key that starts with a dot is the architecture's:
    `.block_count` is `llama.block_count`.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        headers = [read_header(path) for path in paths]
        self.header = headers[0]
        self.tensors = {name: t for header in headers for name, t in header.tensors.items()}
        self._split_of = {name: i for i, header in enumerate(headers) for name in header.tensors}
        if self.get("split.no", 0) or max(self.get("split.count", 1), 1) != len(paths):
            raise GgufError(
                f"{self} is one of {self.get('split.count', 1)} splits. Keep them together, under "
                f"names like model-00001-of-00002.gguf."
            )
        if self.get("split.tensors.count", len(self.tensors)) != len(self.tensors):
            raise GgufError(f"the splits of {self} do not belong together; download them again")

    def __str__(self) -> str:
        return str(self.paths[0])

    @property
    def architecture(self) -> str:
        return str(self["general.architecture"])

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise GgufError(f"{self} lacks the setting {self._whole(key)}; convert the model again")
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self.header.metadata.get(self._whole(key), default)

    def has(self, tensor: str) -> bool:
        """Whether there is such a tensor. `blk.*.` stands for any block."""
        first, star, last = tensor.partition("*")
        if not star:
            return tensor in self.tensors
        return any(name.startswith(first) and name.endswith(last) for name in self.tensors)

    def shape(self, tensor: str) -> tuple[int, ...]:
        return self._stored(tensor).shape

    def token(self, *texts: str) -> int:
        """The id of the first of these that is a control or a user-defined token."""
        for text in texts:
            if text in self.header.added_tokens:
                return self.header.added_tokens[text]
        raise GgufError(f"{self} has no token {texts[0]}, which images need; use another file")

    def numbers(self, tensor: str) -> list[float]:
        """The values of a small tensor that stands for a setting."""
        return ops.dequantize(self.read(tensor)).flatten().tolist()

    def read(self, tensor: str, index: int | None = None) -> ops.Weight:
        """A view of a tensor, or of one entry of a stack. Only a matrix stays quantised."""
        stored = self._stored(tensor)
        shape, start, size = stored.shape, stored.start, stored.nbytes
        if index is not None:
            size //= shape[0]
            shape, start = shape[1:], start + index * size
        mapped = self._maps[self._split_of[tensor]]
        if stored.type in FLOAT_TYPES:
            return mapped.view(start, start + size, FLOAT_TYPES[stored.type], shape)
        data = mapped.view(start, start + size, torch.uint8, (math.prod(shape[:-1]), -1))
        weight = ops.BlockWeight.from_gguf(data, stored.type)
        return weight if len(shape) == 2 else weight.dequantize().view(shape)

    def _stored(self, tensor: str) -> Stored:
        if tensor not in self.tensors:
            raise GgufError(f"{self} has no tensor {tensor}; it is not a whole model")
        return self.tensors[tensor]

    def _whole(self, key: str) -> str:
        return self.architecture + key if key.startswith(".") else key

    @cached_property
    def _maps(self) -> list[MappedBytes]:
        return [MappedBytes(path) for path in self.paths]
