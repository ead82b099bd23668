"""Rotary position embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.core.step import Grid, RotaryRegimes
from octavo.layers.base import Batch, Layer
from octavo.weights.loader import Loader


@dataclass(frozen=True)
class LongRope:
    """LongRoPE scaling: one set of frequencies up to the original length, and another beyond."""

    original_length: int
    long: tuple[float, ...]

    @property
    def regimes(self) -> RotaryRegimes:
        return RotaryRegimes(self.original_length, dynamic=False)

    def frequencies(self, short: tuple[float, ...], lengths: NDArray[np.int_]) -> NDArray[Any]:
        """The frequencies for each of `lengths`, as `[lengths, pairs]`."""
        return np.where(lengths[:, None] > self.original_length, self.long, short)


@dataclass(frozen=True)
class DynamicNtk:
    """Dynamic NTK scaling: beyond the original length, the base grows with every token."""

    original_length: int
    factor: float

    @property
    def regimes(self) -> RotaryRegimes:
        return RotaryRegimes(self.original_length, dynamic=True)

    def frequencies(self, short: tuple[float, ...], lengths: NDArray[np.int_]) -> NDArray[Any]:
        """The frequencies for each of `lengths`, as `[lengths, pairs]`."""
        # The fastest pair is unchanged, and the slowest is stretched in full.
        stretch = 1 + self.factor * np.maximum(lengths / self.original_length - 1, 0)
        return short / stretch[:, None] ** np.linspace(0, 1, len(short))


@dataclass(frozen=True)
class RotarySpec:
    """The settings of a rotary embedding."""

    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's channels that rotates."""
    amplitude: float = 1.0
    """A factor on the channels that rotate, with which YaRN and LongRoPE sharpen attention."""
    by_length: LongRope | DynamicNtk | None = None
    """The scaling that changes the frequencies as a sequence grows, if any."""
    axes: tuple[int, ...] = ()
    """With multimodal positions, what each pair follows: 0 time, 1 the row, 2 the column."""


class Rotary(Layer):
    """The table of cosines and sines that attention layers share, with a row for each position."""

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

    def rows(self, batch: Batch) -> Tensor:
        """Each token's row of `cos_sin`."""
        return batch.positions


class StepRotary(Rotary):
    """A table with a row for each token of a step, for angles that position alone does not give.

    The runner rewrites the table in place before each step, so graphs read it like any other.
    """

    def __init__(self, spec: RotarySpec) -> None:
        super().__init__(spec, max_length=0)
        self.scaling = spec.by_length

    def allocate(self, tokens: int, device: torch.device) -> None:
        self.cos_sin = torch.zeros(tokens, 2 * len(self.spec.frequencies), device=device)
        self._rows = torch.arange(tokens, dtype=torch.int32, device=device)

    def write(self, positions: Tensor, frequencies: Tensor) -> None:
        """Fill the table from float32 positions and frequencies, which broadcast to
        `[tokens, pairs]`.
        """
        # In float64, or the last bit of a cosine could depend on its row in the batch.
        angles = (positions * frequencies).double()
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.cos_sin[: len(table)] = table.mul_(self.spec.amplitude)

    def rows(self, batch: Batch) -> Tensor:
        return self._rows[: len(batch.positions)]


def make_rotary(spec: RotarySpec, max_length: int) -> Rotary:
    return StepRotary(spec) if spec.by_length or spec.axes else Rotary(spec, max_length)


def on_axes(places: NDArray[np.int_], grids: Sequence[Grid]) -> NDArray[np.int_]:
    """The time, row and column of the tokens at these rising places of a sequence.

    Text has one position on all three. An image's tokens count their rows and columns from the
    position of its first, and text goes on after the greatest of those.
    """
    positions = places[:, None].repeat(3, axis=1)
    for start, rows, columns in grids:
        first, end = places.searchsorted([start, start + rows * columns])
        if first < end:
            within = places[first:end] - start
            positions[first:end] -= within[:, None]
            positions[first:end, 1:] += np.stack(np.divmod(within, columns), axis=1)
        positions[end:] -= rows * columns - max(rows, columns)
    return positions


def turning(rotary: Rotary | None, batch: Batch) -> dict[str, Any]:
    """The arguments with which an op turns this step's tokens by a rotary table, if any."""
    return {"positions": rotary.rows(batch), "cos_sin": rotary.cos_sin} if rotary else {}
