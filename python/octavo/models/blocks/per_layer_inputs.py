"""Per-layer embeddings: a short vector for each token and block, beside the residual stream."""

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.models.architecture import Architecture
from octavo.models.blocks.builder import BlockBuilder
from octavo.ops.runtime.callbacks import callback
from octavo.ops.runtime.devices import activation_dtype
from octavo.weights.loader import Loader

_SHARE = 0.5**0.5
"""The factor on each of the two terms of a per-layer input, which keeps their sum's variance."""


class PerLayerInputs(Layer):
    """All blocks' inputs: a row of a second table, plus a normalised projection of the embedding.

    `looked_up_as` maps placeholder tokens to the one whose row they take.
    """

    def __init__(self, a: Architecture, base: str, size: int, looked_up_as: dict[int, int]) -> None:
        super().__init__()
        self.name = base + "per_layer_projection_norm"
        self.size = size
        self.width = a.layers * size
        self.table = Embedding(base + "embed_tokens_per_layer", a.vocab_size, self.width, size**0.5)
        self.table.role = "head"  # It is half of a small model, so it is rounded as a tied head is.
        self.projection = Linear(a.hidden_size, {base + "per_layer_model_projection": self.width})
        self._eps = a.norm.eps * a.hidden_size  # As if the projection were over sqrt(hidden_size).
        self._vocab_size = a.vocab_size
        self._looked_up_as = {k: v for k, v in looked_up_as.items() if k < a.vocab_size}

    @property
    def weight_count(self) -> int:
        return self.size

    def load(self, loader: Loader) -> None:
        self._weight = loader.vector(f"{self.name}.weight", self.size)
        dtype = activation_dtype(loader.dtype, loader.device)
        self._share = torch.full_like(self._weight, _SHARE, dtype=dtype)
        rows = torch.arange(self._vocab_size, dtype=torch.int32)
        for token, row in self._looked_up_as.items():
            rows[token] = row
        self._rows = rows.to(loader.device)

    def forward(self, embedded: Tensor, ids: Tensor) -> Tensor:
        projected = self.projection(embedded).unflatten(1, (-1, self.size))
        share = self._share.expand(projected.shape)
        out = ops.gated_norm(projected, share, self._weight, eps=self._eps, activation="identity")
        out, scale = out.flatten(1), self.table.scale * _SHARE
        ops.embed(out, self.table.packed, self._rows_of(ids), scale=scale, accumulate=True)
        return out

    def _rows_of(self, ids: Tensor) -> Tensor:
        if not self._looked_up_as:
            return ids
        rows = torch.empty(len(ids), dtype=ids.dtype, device=ids.device)
        callback(self._renumber, rows, ids)
        return rows

    def _renumber(self, rows: Tensor, ids: Tensor) -> None:
        torch.index_select(self._rows, 0, ids, out=rows)


class PerLayerBranch(nn.Module):
    """A block's third branch, in which the residual stream gates the block's own input."""

    def __init__(self, builder: BlockBuilder, size: int) -> None:
        super().__init__()
        a = builder.architecture
        self.gate = builder.linear("per_layer_input_gate", a.hidden_size, size)
        self.out = builder.linear("per_layer_projection", size, a.hidden_size)
        self.norm = builder.norm("post_per_layer_input_norm")
        self._columns = slice(builder.layer * size, (builder.layer + 1) * size)
        self._activation = a.activation

    def forward(self, residual: Tensor, inputs: Tensor) -> None:
        """Add the branch to the residual stream. `inputs` are those of all blocks."""
        gated = ops.apply_gate(inputs[:, self._columns], self.gate(residual), self._activation)
        self.norm.add_to(residual, self.out(gated))
