"""The interface of a canonical quantised weight.

Every checkpoint format is read into one of a few such classes, and every backend packs from them,
so formats and kernels do not multiply. A class owns all that depends on its encoding: how it is
sliced, joined, saved and packed. `scaled.py`, `rotated.py` and `blocks.py` have the classes.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from octavo.ops.packing.fragments import FragmentWeight
from octavo.ops.packing.panels import Panels, Zeros, pack_floats
from octavo.ops.quant.inputs import InputFormat

Q = TypeVar("Q", bound="QuantizedWeight")

KINDS: dict[str, type["QuantizedWeight"]] = {}
"""The classes of weight, by their `kind`."""


class W8A8Weight(NamedTuple):
    """A weight as a GPU multiplies it by 8-bit inputs."""

    values: Tensor
    scales: Tensor
    """`[N, 1]`, or one for each square block."""
    inputs: InputFormat


@dataclass(frozen=True, eq=False)
class QuantizedWeight(ABC):
    """A quantised `[N, K]` matrix. As with a tensor, `weight[rows]` takes a slice or indices.

    A sharded checkpoint stores a subclass's fields, under the name that the subclass declares:
    `class Int8Weight(QuantizedWeight, kind="int8")`.
    """

    values: Tensor
    """The encoded weights, with a first axis of N."""

    kind: ClassVar[str]
    runs_on_gpu: ClassVar[bool] = True
    serves_as_table: ClassVar[bool] = False
    """Whether a CPU keeps an embedding table in this form. Otherwise it is dequantised."""
    serves_as_gpu_table: ClassVar[bool] = False
    _BY_ROW: ClassVar[tuple[str, ...]] = ("values",)
    """The fields that are None, or tensors with a first axis of N."""

    def __init_subclass__(cls, kind: str = "") -> None:
        super().__init_subclass__()
        if kind:
            cls.kind, KINDS[kind] = kind, cls

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """`[N, K]`."""

    @property
    def device(self) -> torch.device:
        return self.values.device

    def __len__(self) -> int:
        return len(self.values)

    def to(self: Q, device: torch.device | str) -> Q:
        tensors = {name: v for name, v in vars(self).items() if isinstance(v, Tensor)}
        moved: dict[str, Any] = {name: tensor.to(device) for name, tensor in tensors.items()}
        return replace(self, **moved)

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The matrix in float32."""

    # Slicing and joining, for tensor parallelism and fused layers.

    def __getitem__(self: Q, rows: slice | Tensor) -> Q:
        return replace(self, **{name: tensor[rows] for name, tensor in self._by_row().items()})

    @abstractmethod
    def columns(self: Q, start: int, stop: int) -> Q:
        """Columns `start` to `stop`. Raises `ValueError` if the encoding cannot be split there."""

    def layout(self) -> dict[str, object]:
        """All that weights must have in common for one kernel to serve the rows of each."""
        layout: dict[str, object] = {"kind": self.kind}
        for name, value in vars(self).items():
            if name in self._BY_ROW:
                layout[name] = value is None
            else:
                layout[name] = value.tolist() if isinstance(value, Tensor) else value
        return layout

    def join(self: Q, others: Sequence[Q]) -> Q:
        """These rows, followed by those of `others`, which have the same `layout`."""
        joined: dict[str, Any] = {
            name: torch.cat([tensor, *(getattr(other, name) for other in others)])
            for name, tensor in self._by_row().items()
        }
        return replace(self, **joined)

    # Sharded checkpoints.

    def for_saving(self: Q) -> Q:
        """A copy with its fields as they are stored, which may be more compact."""
        return self

    @abstractmethod
    def after_loading(self: Q, shape: tuple[int, int], first_column: int) -> Q:
        """Undo `for_saving`, for a layer that holds `shape` of a matrix, from `first_column` on.

        Raises `ValueError` unless the fields agree with each other and with the layer.
        """

    # Packing for kernels.

    @abstractmethod
    def to_panels(self, halves: int, zeros: Zeros) -> Panels:
        """The matrix packed for a CPU, in memory from `zeros`. A gated one has two `halves`."""

    @abstractmethod
    def to_fragments(self, gated: bool, *, allow_sparse: bool = True) -> FragmentWeight:
        """The matrix packed for a GPU's 16-bit inputs. If `gated`, its first half is the gate."""

    def to_w8a8(self) -> W8A8Weight | None:
        """The matrix for a GPU's 8-bit inputs, if it asks for those and a kernel could take it."""
        return None

    def _by_row(self) -> dict[str, Any]:
        return {name: v for name in self._BY_ROW if (v := getattr(self, name)) is not None}

    @staticmethod
    def _require(valid: bool, shape: tuple[int, int]) -> None:
        if not valid:
            raise ValueError(f"its fields do not describe a {shape[0]} x {shape[1]} matrix")


Weight = Tensor | QuantizedWeight


@dataclass(frozen=True, eq=False)
class MixedWeight(QuantizedWeight):
    """The rows of weights that are not quantised alike, as `concatenate` joins them.

    `values` number the rows of `parts`, end to end, that it has. No kernel takes it whole: layers
    pack each of its `runs_of` apart.
    """

    parts: tuple[Weight, ...]

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.parts[0].shape[1]])

    def to(self, device: torch.device | str) -> "MixedWeight":
        return MixedWeight(self.values.to(device), tuple(part.to(device) for part in self.parts))

    def dequantize(self) -> Tensor:
        return torch.cat([dequantize(run).float() for run in runs_of(self)])

    def columns(self, start: int, stop: int) -> "MixedWeight":
        return replace(self, parts=tuple(columns_of(part, start, stop) for part in self.parts))

    def after_loading(self, shape: tuple[int, int], first_column: int) -> NoReturn:
        raise ValueError("a mixed weight is saved as its runs")

    def to_panels(self, halves: int, zeros: Zeros) -> NoReturn:
        raise ValueError(_UNLIKE)

    def to_fragments(self, gated: bool, *, allow_sparse: bool = True) -> NoReturn:
        raise ValueError(_UNLIKE)


_UNLIKE = "rows that are quantised in different ways cannot be packed as one matrix"


def runs_of(weight: Weight) -> list[Weight]:
    """A weight's rows in order, as weights of which none is mixed."""
    if not isinstance(weight, MixedWeight):
        return [weight]
    starts = weight.values.new_tensor([0, *map(len, weight.parts)]).cumsum(0)
    owners = torch.bucketize(weight.values.contiguous(), starts, right=True) - 1
    parts, counts = owners.unique_consecutive(return_counts=True)
    runs = zip(parts.tolist(), weight.values.split(counts.tolist()), strict=True)
    return [weight.parts[part][rows - starts[part]] for part, rows in runs]


def columns_of(weight: Weight, start: int, stop: int) -> Weight:
    """Some columns of a dense or quantised weight."""
    return weight[:, start:stop] if isinstance(weight, Tensor) else weight.columns(start, stop)


def dequantize(weight: Weight) -> Tensor:
    """A quantised `[N, K]` weight in float32, or a dense one as it is."""
    return weight if isinstance(weight, Tensor) else weight.dequantize()


def to_panels(weight: Weight, halves: int, zeros: Zeros) -> Panels:
    """A dense or quantised weight, packed for a CPU."""
    if isinstance(weight, Tensor):
        return Panels(pack_floats(weight, halves, zeros))
    return weight.to_panels(halves, zeros)


def can_concatenate(weights: Sequence[Weight]) -> bool:
    """Whether these are quantised alike, so that one kernel can serve the rows of all."""
    return len(alike_runs(weights)) == 1


def alike_runs(weights: Sequence[Weight]) -> list[list[Weight]]:
    """The rows of each weight in turn, with neighbours that are quantised alike in one list."""
    runs = (run for weight in weights for run in runs_of(weight))
    return [list(alike) for _, alike in groupby(runs, _layout)]


def concatenate(weights: Sequence[Weight]) -> Weight:
    """One weight with the rows of each in turn. It is mixed unless they are quantised alike."""
    parts = tuple(map(_joined, alike_runs(weights)))
    if len(parts) == 1:
        return parts[0]
    return MixedWeight(torch.arange(sum(map(len, parts)), device=parts[0].device), parts)


def _joined(parts: list[Any]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else parts[0].join(parts[1:])


def _layout(weight: Weight) -> dict[str, object] | None:
    return None if isinstance(weight, Tensor) else weight.layout()
