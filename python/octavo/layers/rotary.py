"""Rotary position embeddings."""

from dataclasses import dataclass

import torch

from octavo.layers.base import Layer
from octavo.weights.loader import Loader


@dataclass(frozen=True)
class RotarySpec:
    size: int
    """How many of a head's channels turn."""
    base: float


class Rotary(Layer):
    """The table of cosines and sines that attention layers share."""

    def __init__(self, spec: RotarySpec, max_length: int) -> None:
        super().__init__()
        self.spec = spec
        self.max_length = max_length

    @property
    def weight_count(self) -> int:
        return self.max_length * self.spec.size

    def load(self, loader: Loader) -> None:
        # In float32, as models were trained: exact angles would differ from theirs at long range.
        exponents = torch.arange(0, self.spec.size, 2, dtype=torch.float32) / self.spec.size
        positions = torch.arange(self.max_length, dtype=torch.float32)
        angles = torch.outer(positions, 1 / self.spec.base**exponents)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1).to(loader.device)
