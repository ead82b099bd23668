"""Int8 weights that are stored behind a Hadamard rotation, for a CPU.

A few of a layer's inputs are far larger than the rest, and would leave the rest few of their 8
bits. A rotation spreads each over its neighbours, so that one scale can serve hundreds of inputs.
The weights take the inverse rotation, which leaves their product as it was.
"""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from octavo.ops.packing import panels
from octavo.ops.packing.fragments import FragmentWeight
from octavo.ops.quant.scaled import Int8Weight
from octavo.ops.quant.weights import QuantizedWeight
from octavo.ops.runtime.native import _C

_UNIT = _C.GROUP_UNIT
_BUTTERFLY = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device="cpu")
_HADAMARD = reduce(torch.kron, [_BUTTERFLY] * (_UNIT.bit_length() - 1))


def _rotate(matrix: Tensor) -> Tensor:
    """Rotate each unit of columns. Sums are exact in float64, so a row rounds alike anywhere."""
    return (matrix.double().unflatten(1, (-1, _UNIT)) @ _HADAMARD).flatten(1).float()


def _span(start: int, width: int) -> tuple[int, int]:
    """Where some columns begin in the whole units that hold them, and how wide those units are."""
    first = start % _UNIT
    return first, -(-(first + width) // _UNIT) * _UNIT


@dataclass(frozen=True, eq=False)
class RotatedWeight(QuantizedWeight, kind="rotated"):
    """A weight that is `width` columns, from `first` on, of the rotation of `values * scales`.

    Each unit of 32 columns is rotated by itself. `values` are int8, in one group of whole units.
    """

    scales: Tensor
    group_size: int
    width: int
    first: int = 0

    runs_on_gpu = False
    serves_as_table = True
    _BY_ROW = ("values", "scales")

    @staticmethod
    def nearest(matrix: Tensor) -> "RotatedWeight":
        """A float matrix, rounded with a scale for each row."""
        (rows, width), size = matrix.shape, _span(0, matrix.shape[1])[1]
        values = matrix.new_empty(rows, size, dtype=torch.int8)
        scales = matrix.new_empty(rows, 1, dtype=torch.float32)
        _C.loading.round_rotated(values, scales, panels.dense_rows(matrix))
        return RotatedWeight(values, scales, size, width)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.width])

    @property
    def stored(self) -> Int8Weight:
        """The matrix before its rotation."""
        return Int8Weight(self.values, self.scales, self.group_size)

    def dequantize(self) -> Tensor:
        return _rotate(self.stored.dequantize())[:, self.first : self.first + self.width]

    def columns(self, start: int, stop: int) -> "RotatedWeight":
        first, size = _span(self.first + start, stop - start)
        values = self.values[:, self.first + start - first :][:, :size]
        return replace(self, values=values, group_size=size, width=stop - start, first=first)

    def after_loading(self, shape: tuple[int, int], first_column: int) -> "RotatedWeight":
        first, size = _span(first_column, shape[1])
        self._require((self.width, self.first, self.group_size) == (shape[1], first, size), shape)
        self.stored.after_loading((shape[0], size), 0)
        return self

    def to_panels(self, halves: int, zeros: panels.Zeros) -> panels.Panels:
        matrix, order = self.stored.to_panels(halves, zeros).matrix, None
        if self.first:
            order = torch.arange(panels.packed_depth(self.stored)).int() - self.first
        return panels.Panels(matrix, _C.Encoding.rotated_int8, order)

    def to_fragments(self, gated: bool, *, allow_sparse: bool = True) -> FragmentWeight:
        raise ValueError("only a CPU takes a rotated weight; dequantise it for a GPU")
