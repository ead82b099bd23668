"""Where an image's embeddings enter a prompt."""

import torch
from torch import Tensor, nn

from octavo.ops.runtime.callbacks import callback


class Splice(nn.Module):
    """Replaces the rows that are `chosen` with those of `values`.

    The runner gives it both, and refills them for each step. A draft model gets neither, and so
    guesses from the text alone.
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
