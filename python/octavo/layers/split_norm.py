"""A norm of queries and keys that spans all their heads, which may lie on several ranks."""

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.collectives import SINGLE_RANK, ParallelState
from octavo.weights.loader import Loader


class QueryKeyNorm(Layer):
    """An RMSNorm of all of a token's queries together, and another of all its keys.

    `parts` maps the two modules' names to their widths. Ranks sum their mean squares. All hold as
    many columns, so that gives the whole mean even where several hold the same KV head.
    """

    def __init__(self, parts: dict[str, int], eps: float) -> None:
        super().__init__()
        self.parts = parts
        self.eps = eps
        self._held = [range(width) for width in parts.values()]
        self._parallel = SINGLE_RANK

    @property
    def names(self) -> list[str]:
        return list(self.parts)

    @property
    def weight_count(self) -> int:
        return sum(map(len, self._held))

    def keep_columns(self, queries: range, keys: range, parallel: ParallelState) -> None:
        self._held, self._parallel = [queries, keys], parallel

    def load(self, loader: Loader) -> None:
        whole = (loader.vector(f"{name}.weight", width) for name, width in self.parts.items())
        held = zip(whole, self._held, strict=True)
        self.weight = torch.cat([weight[run.start : run.stop] for weight, run in held])

    def forward(self, qkv: Tensor) -> Tensor:
        """Normalise the queries and keys of a fused projection in place, and return it."""
        x, split, ranks = qkv[:, : len(self.weight)], len(self._held[0]), self._parallel.shards
        squares = ops.mean_squares(x, split)
        if ranks > 1:
            self._parallel.all_reduce(squares)
        ops.norm_by_squares(x, squares, self.weight, split, eps=self.eps, ranks=ranks)
        return qkv
