"""The RMSNorm of rows whose columns are spread over ranks, in two steps with a sum between them.

A row of `x`, which is `[tokens, width]`, is two parts that are normalised apart: the columns before
`split`, and the rest. A CPU takes float32.
"""

import torch
from torch import Tensor

from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


@replaceable
def mean_squares(x: Tensor, split: int) -> Tensor:
    """The mean of the squares of each part, as float32 `[tokens, 2]`."""
    out = torch.empty(*x.shape[:1], 2, dtype=torch.float32, device=x.device)
    _C.mean_squares(out, x, split)
    return out


@replaceable
def norm_by_squares(
    x: Tensor, squares: Tensor, weight: Tensor, split: int, *, eps: float, ranks: int = 1
) -> None:
    """Normalise `x` in place. `squares` is the sum of the `mean_squares` of so many `ranks`."""
    _C.norm_by_squares(x, squares, weight, split, ranks, eps)
