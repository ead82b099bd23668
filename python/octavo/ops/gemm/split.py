"""Linear layers whose parts a checkpoint quantised in different ways."""

from dataclasses import dataclass, replace

from torch import Tensor

from octavo.ops.gemm.packed import PackedLinear, floats
from octavo.ops.quant.inputs import Rows
from octavo.ops.rowwise import Activation, activated, new_rows


@dataclass(frozen=True)
class SplitLinear(PackedLinear):
    """A layer that multiplies by each of its `parts` in turn, none of which is gated."""

    parts: tuple[PackedLinear, ...]

    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        x, widths = floats(x), [part.out_features for part in self.parts]
        out = new_rows(x, sum(widths))
        for part, columns in zip(self.parts, out.split(widths, dim=1), strict=True):
            part.write(columns, x)
        return activated(out, activation, self.gated)

    def tensors(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.tensors()]

    def rounding_inputs(self) -> "SplitLinear":
        return replace(self, parts=tuple(part.rounding_inputs() for part in self.parts))
