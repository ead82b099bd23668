"""The choice of the cached entries that each token attends to."""

from typing import Any

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch, Layer
from octavo.ops.sparse import ROW_WIDTHS
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError


class TopEntries(Layer):
    """The last step of an indexer: scoring the cached keys, and keeping the best `top_k`.

    The options are those of `ops.select_entries`.
    """

    def __init__(
        self, heads: int, width: int, top_k: int, *, expand: bool = False, tail: bool = False
    ) -> None:
        super().__init__()
        if width not in ROW_WIDTHS:
            raise LoadError(
                f"an indexer's keys of {width} channels are not implemented. Octavo supports: "
                f"multiples of {ROW_WIDTHS.step} up to {ROW_WIDTHS[-1]}."
            )
        if min(heads, top_k) < 1:
            raise LoadError(
                f"an indexer with {heads} heads cannot keep {top_k} entries; mend config.json"
            )
        self.heads = heads
        self.width = width
        self.top_k = top_k
        self.expand = expand
        self.tail = tail

    @property
    def weight_count(self) -> int:
        return 0

    def load(self, loader: Loader) -> None:
        """It has no weights."""

    def forward(
        self, query: Tensor, weights: Tensor | None, keys: ops.RowSource, batch: Batch
    ) -> ops.Selection:
        return ops.select_entries(
            query,
            weights,
            keys,
            batch.query_starts,
            batch.lengths,
            top_k=self.top_k,
            expand=self.expand,
            tail=self.tail,
            max_length=batch.extent.length,
        )


class SharedSelection:
    """A model's latest selection in a forward pass, for its layers that have no indexer."""

    current: ops.Selection


class ReusedSelection(nn.Module):
    """What stands in for an indexer in a layer that attends as the last one with an indexer did.

    A pipeline keeps the two in one stage.
    """

    def __init__(self, shared: SharedSelection) -> None:
        super().__init__()
        self._shared = shared

    def forward(self, *_: Any) -> ops.Selection:
        return self._shared.current
