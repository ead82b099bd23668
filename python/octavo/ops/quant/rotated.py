"""Int8 weights that are stored behind a Hadamard rotation, for a CPU.

A few of a layer's inputs are far larger than the rest, and would leave the rest few of their 8
bits. A rotation spreads each over its neighbours, so that one scale can serve hundreds of inputs.
The weights take the inverse rotation, which leaves their product as it was.
"""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.quant.weights import Int8Weight, QuantizedWeight
from octavo.ops.runtime.native import _C

_UNIT = _C.GROUP_UNIT
_BUTTERFLY = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64, device="cpu")
_HADAMARD = reduce(torch.kron, [_BUTTERFLY] * (_UNIT.bit_length() - 1))


def _rotate(matrix: Tensor) -> Tensor:
    """Sums of real weights are exact in float64, so a row rounds alike in any matrix."""
    return (matrix.double().unflatten(1, (-1, _UNIT)) @ _HADAMARD).flatten(1).float()


def before_rotation(matrix: Tensor) -> Tensor:
    """The matrix, of whole units of columns, that rotates to this one."""
    return _rotate(pad(matrix, (0, -matrix.shape[1] % _UNIT))) / _UNIT


def span(start: int, width: int) -> tuple[int, int]:
    """Where some columns begin in the whole units that hold them, and how wide those units are."""
    first = start % _UNIT
    return first, -(-(first + width) // _UNIT) * _UNIT


@dataclass(frozen=True, eq=False)
class RotatedWeight(QuantizedWeight):
    """`width` columns, from column `first` on, of the rotation of `values * scales`.

    It rotates each 32 columns by themselves. `values` are int8, in one group of such units.
    """

    width: int
    first: int = 0

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.width])

    @property
    def stored(self) -> Int8Weight:
        return Int8Weight(self.values, self.scales, self.group_size)

    def dequantize(self) -> Tensor:
        return _rotate(self.stored.dequantize())[:, self.first : self.first + self.width]

    def columns(self, start: int, stop: int) -> "RotatedWeight":
        first, size = span(self.first + start, stop - start)
        values = self.values[:, self.first + start - first :][:, :size]
        return replace(self, values=values, group_size=size, width=stop - start, first=first)
