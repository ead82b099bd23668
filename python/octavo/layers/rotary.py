"""Rotary position embeddings."""

from dataclasses import dataclass

import torch

from octavo.layers.base import Layer
from octavo.weights.loader import Loader


@dataclass(frozen=True)
class RotarySpec:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of a head's channels that turns."""
    amplitude: float = 1.0
    """Multiplies the channels that turn: YaRN and LongRoPE sharpen attention so."""


class Rotary(Layer):
    """The table of cosines and sines that attention layers share."""

    def __init__(self, spec: RotarySpec, max_length: int) -> None:
        super().__init__()
        self.spec = spec
        self.max_length = max_length

    @property
    def weight_count(self) -> int:
        return self.max_length * 2 * len(self.spec.frequencies)

    def load(self, loader: Loader) -> None:
        # In float32, as models were trained: exact angles would differ from theirs at long range.
        positions = torch.arange(self.max_length, dtype=torch.float32)
        angles = torch.outer(positions, torch.tensor(self.spec.frequencies, dtype=torch.float32))
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.cos_sin = table.mul_(self.spec.amplitude).to(loader.device)
