"""Putting images' embeddings in place of their placeholder tokens'."""

import torch
from torch import Tensor, nn

from octavo.ops.runtime.callbacks import callback


class Splice(nn.Module):
    """A layer that replaces the `chosen` rows of its input with those of `values`.

    The runner sets both, and refills them for each step. A draft model gets neither, and so drafts
    from the text alone.
    """

    values: Tensor | None = None
    chosen: Tensor
    """`[tokens, 1]` booleans."""

    def forward(self, x: Tensor) -> Tensor:
        if self.values is not None:
            callback(_replace, x, self.chosen[: len(x)], self.values[: len(x)])
        return x


def _replace(x: Tensor, chosen: Tensor, values: Tensor) -> None:
    torch.where(chosen, values, x, out=x)
