"""A factor on queries that grows with their position, to keep attention sharp in a long context."""

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.ops.rowwise import new_rows
from octavo.weights.loader import Loader

_WIDTH = 16  # Each factor is repeated so often, which divides any head size.


class QueryScale(Layer):
    """Multiplies the query at position p by `1 + beta * ln(1 + p // period)`. Layers share one."""

    def __init__(self, beta: float, period: int, max_length: int) -> None:
        super().__init__()
        self.beta = beta
        self.period = period
        self.max_length = max_length

    @property
    def weight_count(self) -> int:
        return self.max_length * _WIDTH

    def load(self, loader: Loader) -> None:
        periods = torch.arange(self.max_length) // self.period
        factors = (1 + self.beta * periods.double().log1p()).float()
        self.table = factors[:, None].repeat(1, _WIDTH).to(loader.device)

    def forward(self, query: Tensor, positions: Tensor) -> Tensor:
        """`query` is `[tokens, heads * head_size]`."""
        factors, runs = new_rows(query, _WIDTH), query.unflatten(1, (-1, _WIDTH))
        ops.embed(factors, self.table, positions)
        return ops.apply_gate(runs, factors[:, None].expand_as(runs), "identity").flatten(1)
