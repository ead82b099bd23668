"""The canonical quantised weights. Every checkpoint format is read into one of these, and every
backend packs from them, so formats and kernels do not multiply. `rotated.py` adds one for a CPU.

They are plain and roomy, one value to a byte, as they live only until their layer is packed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

Q = TypeVar("Q", bound="QuantizedWeight")


@dataclass(frozen=True)
class InputScaling:
    """How a checkpoint quantises a layer's inputs, to the type of the layer's weights."""

    scale: float | None = None
    """Static. None: dynamic, for each token and each of the weight's groups."""
    zero_point: int = 0
    """With a static scale: `x = scale * (q - zero_point)`."""
    symmetric: bool = True

    def covering(self, other: "InputScaling") -> "InputScaling":
        """A scaling whose range holds both ranges, for layers that are fused."""
        symmetric = self.symmetric and other.symmetric
        if self == other:
            return self
        if self.scale is None or other.scale is None:
            return InputScaling(symmetric=symmetric)
        if symmetric:
            return InputScaling(max(self.scale, other.scale))
        both = (self.scale, self.zero_point), (other.scale, other.zero_point)
        low = min(scale * (-128 - zero) for scale, zero in both)
        high = max(scale * (127 - zero) for scale, zero in both)
        scale = (high - low) / 255
        return InputScaling(scale, round(-128 - low / scale), symmetric=False)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An `[N, K]` matrix, with a scale for each row and each group of `group_size` columns.

    The last group may be short. Scales that a checkpoint shares between rows are repeated.
    As with a tensor, `weight[rows]` selects rows, by a slice or by indices.
    """

    values: Tensor
    scales: Tensor
    """`[N, groups]` float32."""
    group_size: int

    _BY_ROW: ClassVar[tuple[str, ...]] = ("values", "scales")

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self: Q, rows: slice | Tensor) -> Q:
        return replace(self, **{name: tensor[rows] for name, tensor in self._by_row().items()})

    def to(self: Q, device: torch.device | str) -> Q:
        tensors = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    def column_groups(self) -> Tensor:
        """The group of each column."""
        return torch.arange(self.shape[1], device=self.device) // self.group_size

    def dequantize(self) -> Tensor:
        """The matrix in float32."""
        return self.values.float() * self.scales[:, self.column_groups()]

    def columns(self: Q, start: int, stop: int) -> Q:
        """Columns `start` to `stop`, which lie within one group or begin where a group does."""
        first, last = start // self.group_size, (stop - 1) // self.group_size
        if first != last and start % self.group_size:
            raise ValueError(f"cannot split groups of {self.group_size} columns at column {start}")
        cut = {name: tensor[:, first : last + 1] for name, tensor in self._by_row().items()}
        cut["values"] = self.values[:, start:stop]
        return replace(self, group_size=min(self.group_size, stop - start), **cut)

    def _by_row(self) -> dict[str, Any]:
        return {name: v for name in self._BY_ROW if (v := getattr(self, name)) is not None}


@dataclass(frozen=True, eq=False)
class Int8Weight(QuantizedWeight):
    """For W8A8: int8 values, and one group."""

    inputs: InputScaling = InputScaling()


@dataclass(frozen=True, eq=False)
class Fp8Weight(QuantizedWeight):
    """float8_e4m3fn values. One group, unless the checkpoint scales by blocks."""

    inputs: InputScaling | None = InputScaling()
    """None if they stay 16-bit."""


@dataclass(frozen=True, eq=False)
class GroupedWeight(QuantizedWeight):
    """For 16-bit inputs: `scale * (value - zero)`, with uint8 values below `2 ** bits`.

    Scales may be negative.
    """

    bits: int
    """4 or 8."""
    zeros: Tensor | None = None
    """uint8, like `scales`. None: `2 ** (bits - 1)` throughout."""
    group_index: Tensor | None = None
    """For act-order: the int64 group of each column. A group has at most `group_size` columns."""
    sparse: bool = False
    """2:4: of each four neighbours in a row, at most two differ from the zero point."""

    _BY_ROW = ("values", "scales", "zeros")

    def column_groups(self) -> Tensor:
        return super().column_groups() if self.group_index is None else self.group_index

    def zero_points(self) -> Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)

    def dequantize(self) -> Tensor:
        groups = self.column_groups()
        return (self.values.float() - self.zero_points()[:, groups]) * self.scales[:, groups]

    def columns(self, start: int, stop: int) -> "GroupedWeight":
        if self.group_index is None:
            return super().columns(start, stop)
        values, index = self.values[:, start:stop], self.group_index[start:stop]
        return replace(self, values=values, group_index=index)


Weight = Tensor | QuantizedWeight


def dequantize(weight: Weight) -> Tensor:
    """A quantised `[N, K]` weight in float32, or a dense one as it is."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def can_concatenate(weights: Sequence[Weight]) -> bool:
    """Whether these are quantised alike, so that one kernel can serve the rows of all."""
    return all(_layout(weight) == _layout(weights[0]) for weight in weights[1:])


def concatenate(weights: Sequence[Weight]) -> Weight:
    """The rows of each in turn."""
    if not can_concatenate(weights):
        raise ValueError("weights that are quantised in different ways cannot be concatenated")
    parts: Sequence[Any] = weights
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(list(parts))
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in first._by_row()}
    if inputs := getattr(first, "inputs", None):
        for part in parts[1:]:
            inputs = inputs.covering(part.inputs)
        joined["inputs"] = inputs
    return replace(first, **joined)


def _layout(weight: Weight) -> list[object]:
    """All that rows must share."""
    if isinstance(weight, Tensor):
        return []
    layout: list[object] = [type(weight)]
    for name in (field.name for field in fields(weight)):
        value = getattr(weight, name)
        if name in weight._BY_ROW or name == "inputs":
            layout.append(value is None)
        else:
            layout.append(value.tolist() if isinstance(value, Tensor) else value)
    return layout
