"""Embedding tables."""

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.linear import Linear
from octavo.weights.loader import Loader


class Embedding(Linear):
    """A table stored as a linear layer, so that it can double as a tied output head."""

    def __init__(self, name: str, entries: int, width: int) -> None:
        super().__init__(width, {name: entries})

    def load(self, loader: Loader) -> None:
        super().load(loader)
        # Activations take their type from here. A CPU computes in float32 whatever it stores.
        self._dtype = torch.float32 if loader.device.type == "cpu" else loader.dtype

    def lookup(self, ids: Tensor) -> Tensor:
        out = torch.empty(len(ids), self.in_features, dtype=self._dtype, device=ids.device)
        ops.embed(out, self.packed.weight, ids)
        return out

    def add_to(self, x: Tensor, ids: Tensor) -> None:
        ops.embed(x, self.packed.weight, ids, accumulate=True)
