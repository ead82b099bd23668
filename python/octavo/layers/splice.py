"""Putting images' embeddings in place of their placeholder tokens'."""

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.ops.runtime.callbacks import callback


class Splice(nn.Module):
    """A layer that replaces the `chosen` rows of its input with the first part of `values`.

    `depth` further parts are added to the outputs of the first blocks. The runner sets both
    tensors, and refills them for each step.
    """

    values: Tensor | None = None
    """`[tokens, 1 + depth, hidden_size]`, and zero in the rows that are not chosen."""
    chosen: Tensor
    """`[tokens, 1]` booleans."""

    def __init__(self, depth: int = 0) -> None:
        super().__init__()
        self.depth = depth

    def forward(self, x: Tensor) -> Tensor:
        if self.values is not None:
            callback(_replace, x, self.chosen[: len(x)], self.values[: len(x), 0])
        return x

    def add_after(self, layer: int, residual: Tensor) -> None:
        """Add what the images have for the output of this block, if anything."""
        if self.values is not None and layer < self.depth:
            ops.copy(residual, self.values[: len(residual), 1 + layer], accumulate=True)


def _replace(x: Tensor, chosen: Tensor, values: Tensor) -> None:
    torch.where(chosen, values, x, out=x)
