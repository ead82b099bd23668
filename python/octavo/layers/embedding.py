"""Embedding tables."""

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.ops.runtime.devices import activation_dtype
from octavo.weights.loader import Loader
from octavo.weights.shard_spec import ShardSpec


class Embedding(Linear):
    """An embedding table, stored as a linear layer, so that it can double as a tied output head."""

    def __init__(self, name: str, entries: int, width: int, scale: float = 1.0) -> None:
        super().__init__(width, {name: entries}, role="exact")
        self.scale = scale
        self.norm: Norm | None = None
        """A norm of the rows that are looked up. As in PEFT, an adapter adds to its output."""

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._dtype = activation_dtype(loader.dtype, loader.device)
        # Gemma was trained with its scale rounded to the weights' type: 55.5 for sqrt(3072).
        self.scale = torch.tensor(self.scale, dtype=loader.dtype).item()

    def lookup(self, ids: Tensor) -> Tensor:
        out = torch.empty(len(ids), self.in_features, dtype=self._dtype, device=ids.device)
        ops.embed(out, self.packed, ids, scale=self.scale)
        return self.norm(out) if self.norm else out

    def _matrix(self, loader: Loader, name: str, shard: ShardSpec) -> ops.Weight:
        table = super()._matrix(loader, name, shard)
        if isinstance(table, Tensor):
            return table
        if table.serves_as_gpu_table if ops.is_gpu(loader.device) else table.serves_as_table:
            return table
        return table.dequantize().to(loader.dtype)


class Positions(Layer):
    """Learned position embeddings. Some families leave the first `offset` rows unused."""

    def __init__(self, name: str, positions: int, width: int, offset: int = 0) -> None:
        super().__init__()
        self.name = name
        self.shape = offset + positions, width
        self.offset = offset

    @property
    def weight_count(self) -> int:
        return self.shape[0] * self.shape[1]

    def load(self, loader: Loader) -> None:
        self.table = loader.matrix(f"{self.name}.weight", *self.shape)[self.offset :].clone()

    def add_to(self, x: Tensor, positions: Tensor) -> None:
        ops.embed(x, self.table, positions, accumulate=True)
