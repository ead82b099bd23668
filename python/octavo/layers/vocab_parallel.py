"""The token embedding and the head of a model whose vocabulary is split over ranks."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from octavo.layers.collectives import ParallelState
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.ops.runtime.callbacks import callback


class VocabParallelEmbedding(nn.Module):
    """An embedding split by vocabulary. Each shard gives zeros for the others' tokens."""

    def __init__(self, table: Embedding, held: range, parallel: ParallelState) -> None:
        super().__init__()
        self.table = table
        self._held = held
        self._parallel = parallel

    @property
    def scale(self) -> float:
        return self.table.scale

    def lookup(self, ids: Tensor) -> Tensor:
        own = torch.empty(len(ids), dtype=ids.dtype, device=ids.device)
        callback(self._renumber, own, ids)
        out = self.table.lookup(own)
        callback(self._combine, out, own, ids)
        return out

    def _renumber(self, own: Tensor, ids: Tensor) -> None:
        torch.clamp(ids - self._held.start, 0, len(self._held) - 1, out=own)

    def _combine(self, out: Tensor, own: Tensor, ids: Tensor) -> None:
        self._parallel.all_reduce(out.masked_fill_((own != ids - self._held.start)[:, None], 0))


class ParallelLMHead(nn.Module):
    """A head split by vocabulary. Every shard gathers all logits, and so samples the same token."""

    def __init__(self, head: Linear, widths: list[int], parallel: ParallelState) -> None:
        super().__init__()
        self.head = head
        self._widths = widths
        self._parallel = parallel

    def forward(self, x: Tensor) -> Tensor:
        own = self.head(x)
        if missing := max(self._widths) - own.shape[1]:
            own = pad(own, (0, missing))
        pieces = self._parallel.all_gather(own.contiguous())
        return torch.cat([p[:, :width] for p, width in zip(pieces, self._widths, strict=True)], 1)
