"""The canonical weights that hold one code to a byte, with scales: int8, FP8 and grouped integers.

They waste memory for simplicity's sake, as they live only until their layer is packed.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.packing import fragments, panels
from octavo.ops.quant.inputs import SCALE_BLOCK, InputFormat
from octavo.ops.quant.weights import QuantizedWeight, W8A8Weight

S = TypeVar("S", bound="ScaledWeight")
E = TypeVar("E", bound="_EightBitWeight")


@dataclass(frozen=True)
class InputScaling:
    """How a checkpoint quantises a layer's inputs, to the type of the layer's weights."""

    scale: float | None = None
    """The static scale, or None for a dynamic one for each token and each group of columns."""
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
class ScaledWeight(QuantizedWeight):
    """`[N, K]` values, with a scale for each row and each group of `group_size` columns.

    The last group may be short. Scales that a checkpoint shares between rows are repeated.
    """

    scales: Tensor
    """`[N, groups]` float32."""
    group_size: int

    dtype: ClassVar[torch.dtype]
    """The dtype of `values`."""
    _BY_ROW: ClassVar[tuple[str, ...]] = ("values", "scales")

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    @property
    def code_bits(self) -> int:
        return 8

    def codes(self) -> Tensor:
        """The values as the unsigned bytes that kernels read."""
        return self.values.view(torch.uint8)

    @abstractmethod
    def zero_points(self) -> Tensor:
        """The uint8 code that stands for zero, for each of `scales`."""

    @property
    def has_act_order(self) -> bool:
        """Whether a group's columns need not be neighbours."""
        return False

    def column_groups(self) -> Tensor:
        """The group of each column."""
        return torch.arange(self.shape[1], device=self.device) // self.group_size

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales[:, self.column_groups()]

    def columns(self: S, start: int, stop: int) -> S:
        """Columns `start` to `stop`, which lie within one group or begin where a group does."""
        first, last = start // self.group_size, (stop - 1) // self.group_size
        if first != last and start % self.group_size:
            raise ValueError(f"cannot split groups of {self.group_size} columns at column {start}")
        kept = {name: tensor[:, first : last + 1] for name, tensor in self._by_row().items()}
        kept["values"] = self.values[:, start:stop]
        return replace(self, group_size=min(self.group_size, stop - start), **kept)

    def after_loading(self: S, shape: tuple[int, int], first_column: int) -> S:
        types = self.values.dtype, self.scales.dtype
        self._require(types == (self.dtype, torch.float32) and self.shape == shape, shape)
        self._require(self.group_size > 0 and self._has_its_scales(), shape)
        return self

    def to_panels(self, halves: int, zeros: panels.Zeros) -> panels.Panels:
        return panels.pack_scaled(self, halves, zeros)

    def to_fragments(self, gated: bool, *, allow_sparse: bool = True) -> fragments.FragmentWeight:
        return fragments.pack_scaled(self, gated, sparse=False)

    def _has_its_scales(self) -> bool:
        return self.scales.shape == (len(self), -(-self.shape[1] // self.group_size))


@dataclass(frozen=True, eq=False)
class _EightBitWeight(ScaledWeight):
    """A weight whose layer's inputs may be quantised to the same 8-bit type."""

    inputs: InputScaling | None = InputScaling()
    """How the inputs are scaled, or None if they stay 16-bit."""

    def join(self: E, others: Sequence[E]) -> E:
        joined = super().join(others)
        scalings = [part.inputs for part in (self, *others) if part.inputs]
        return replace(joined, inputs=reduce(InputScaling.covering, scalings) if scalings else None)

    def layout(self) -> dict[str, object]:
        return super().layout() | {"inputs": self.inputs is None}  # `join` reconciles the rest.

    def to_w8a8(self) -> W8A8Weight | None:
        inputs = self.inputs
        if inputs is None or (inputs.scale is None and not inputs.symmetric):
            return None  # The epilogue has no zero point for each token.
        if self.scales.shape[1] == 1:
            format = InputFormat(self.values.dtype, inputs.scale, inputs.zero_point)
            return W8A8Weight(self.values, self.scales, format)
        blocks = self.scales[::SCALE_BLOCK]
        whole = self.group_size == SCALE_BLOCK and self.shape[1] % SCALE_BLOCK == 0
        square = torch.equal(blocks.repeat_interleave(SCALE_BLOCK, 0), self.scales)
        if whole and square and inputs.scale is None:
            return W8A8Weight(self.values, blocks, InputFormat(self.values.dtype, by_block=True))
        return None


@dataclass(frozen=True, eq=False)
class Int8Weight(_EightBitWeight, kind="int8"):
    """A W8A8 weight: int8 values, in one group."""

    inputs: InputScaling = InputScaling()

    dtype = torch.int8
    serves_as_table = True

    def codes(self) -> Tensor:
        return super().codes() ^ 128

    def zero_points(self) -> Tensor:
        return torch.full_like(self.scales, 128, dtype=torch.uint8)


@dataclass(frozen=True, eq=False)
class Fp8Weight(_EightBitWeight, kind="fp8"):
    """A weight of float8_e4m3fn values, in one group unless the checkpoint scales by blocks."""

    dtype = torch.float8_e4m3fn

    def zero_points(self) -> Tensor:
        return torch.zeros_like(self.scales, dtype=torch.uint8)


@dataclass(frozen=True, eq=False)
class GroupedWeight(ScaledWeight, kind="grouped"):
    """An integer weight for 16-bit inputs: `scale * (value - zero)`.

    Values are uint8, below `2 ** bits`. Scales may be negative.
    """

    bits: int
    """4 or 8."""
    zeros: Tensor | None = None
    """uint8 zero points, shaped like `scales`. None means `2 ** (bits - 1)` throughout."""
    group_index: Tensor | None = None
    """For act-order: the int64 group of each column. A group has at most `group_size` columns."""
    sparse: bool = False
    """2:4: of each four neighbours in a row, at most two differ from the zero point."""

    dtype = torch.uint8
    _BY_ROW = ("values", "scales", "zeros")

    @property
    def code_bits(self) -> int:
        return self.bits

    def zero_points(self) -> Tensor:
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, 2 ** (self.bits - 1), dtype=torch.uint8)

    @property
    def has_act_order(self) -> bool:
        return self.group_index is not None

    def column_groups(self) -> Tensor:
        return super().column_groups() if self.group_index is None else self.group_index

    def dequantize(self) -> Tensor:
        groups = self.column_groups()
        return (self.values.float() - self.zero_points()[:, groups]) * self.scales[:, groups]

    def columns(self, start: int, stop: int) -> "GroupedWeight":
        if self.group_index is None:
            return super().columns(start, stop)
        values, index = self.values[:, start:stop], self.group_index[start:stop]
        return replace(self, values=values, group_index=index)

    def for_saving(self) -> "GroupedWeight":
        """4-bit values are saved two to a byte, with the even column in the low half."""
        if self.bits != 4:
            return self
        even = pad(self.values, (0, self.shape[1] % 2))
        return replace(self, values=even[:, 0::2] | even[:, 1::2] << 4)

    def after_loading(self, shape: tuple[int, int], first_column: int) -> "GroupedWeight":
        self._require(self.bits in (4, 8) and self.zero_points().shape == self.scales.shape, shape)
        values = self.values
        if self.bits == 4:
            if values.dtype != torch.uint8 or values.shape[1:] != (-(-shape[1] // 2),):
                raise ValueError("its values are not pairs of 4 bits")
            values = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)[:, : shape[1]]
        return ScaledWeight.after_loading(replace(self, values=values), shape, first_column)

    def to_fragments(self, gated: bool, *, allow_sparse: bool = True) -> fragments.FragmentWeight:
        return fragments.pack_scaled(self, gated, sparse=self.sparse and allow_sparse)

    def _has_its_scales(self) -> bool:
        # Some columns of an act-order weight keep the scales of all its groups.
        return self.group_index is not None or super()._has_its_scales()
