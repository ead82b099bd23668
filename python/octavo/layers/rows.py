"""Caches that keep each token as a contiguous row, and attention over them."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from octavo import ops
from octavo.core.cache_spec import AnyCacheSpec, CachePart, FullCache, WindowCache
from octavo.layers.base import Batch, CachingLayer, Layer
from octavo.ops.attention import copy_tensor_pages
from octavo.ops.sparse import ROW_WIDTHS, VALUE_SIZES
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError


class RowStore(CachingLayer):
    """A paged cache with a row for each token and head, such as a latent vector or an index key.

    `name` is the module under which a checkpoint may have the scales of an FP8 cache. The store
    takes that of the keys, or that of the values if it `holds_values`.
    """

    rows: Tensor
    """`[pages, heads, page_size, width]`."""
    group: int

    def __init__(
        self, heads: int, width: int, *, window: int = 0, name: str = "", holds_values: bool = False
    ) -> None:
        super().__init__()
        self.heads = heads
        self.width = width
        self.window = window
        self.name = name
        self._holds_values = holds_values
        self._scales: Tensor | None = None
        self._stored_heads, self._held = heads, slice(None)

    @property
    def weight_count(self) -> int:
        return 0

    @property
    def cache_spec(self) -> AnyCacheSpec:
        parts = (CachePart(self.heads, self.width),)
        return WindowCache(self.window, parts=parts) if self.window else FullCache(parts=parts)

    @property
    def scales(self) -> Tensor | None:
        """The `[2, heads]` scales of keys and values, if the cache is FP8 and has any."""
        return self._scales if self.rows.itemsize == 1 else None

    def keep_heads(self, heads: range) -> None:
        self.heads, self._held = len(heads), slice(heads.start, heads.stop)

    def load(self, loader: Loader) -> None:
        scales = loader.kv_scales(self.name, self._stored_heads) if self.name else None
        self._scales = None if scales is None else scales[:, self._held].contiguous()

    def bind_cache(self, parts: Sequence[Tensor], group: int) -> None:
        (self.rows,), self.group = parts, group

    def copy_pages(self, pairs: Tensor) -> None:
        copy_tensor_pages(self.rows, self.rows, pairs)

    def write(self, x: Tensor, batch: Batch, **options: Any) -> None:
        """Cache `[tokens, heads, width]`, after what the `options` of `ops.rotate_rows` do."""
        scales = None if self.scales is None else self.scales[int(self._holds_values)]
        slots = batch.slot_mapping[self.group]
        ops.rotate_rows(x, cache=self.rows, cache_scales=scales, slots=slots, **options)

    def source(
        self, batch: Batch, selection: ops.Selection | None = None, values: "RowStore | None" = None
    ) -> ops.RowSource:
        """These rows as the keys of this step's attention."""
        assert values is None or values.group == self.group
        return ops.RowSource(
            self.rows,
            batch.page_tables[self.group],
            values.rows if values else None,
            window=self.window,
            selection=selection,
            scales=self.scales,
        )


class RowAttention(Layer):
    """Causal attention from `[tokens, heads, width]` to rows that other layers have cached.

    `sinks` names the tensor with a score for each head that joins its softmax, if there is one.
    """

    def __init__(
        self, heads: int, kv_heads: int, width: int, value_size: int, scale: float, sinks: str = ""
    ) -> None:
        super().__init__()
        for kind, size, sizes in ("keys", width, ROW_WIDTHS), ("values", value_size, VALUE_SIZES):
            if size not in sizes:
                raise LoadError(
                    f"cached {kind} of {size} channels are not implemented. Octavo supports: "
                    f"multiples of {sizes.step} up to {sizes[-1]}."
                )
        self.heads = heads
        self.kv_heads = kv_heads
        self.width = width
        self.value_size = value_size
        self.scale = scale
        self.name = sinks
        self._stored_heads, self._held = heads, slice(None)

    @property
    def weight_count(self) -> int:
        return self.heads if self.name else 0

    def keep_heads(self, heads: range, kv_heads: range) -> None:
        self.heads, self.kv_heads = len(heads), len(kv_heads)
        self._held = slice(heads.start, heads.stop)

    def load(self, loader: Loader) -> None:
        self.sinks = loader.vector(self.name, self._stored_heads)[self._held] if self.name else None

    def forward(self, query: Tensor, sources: Sequence[ops.RowSource], batch: Batch) -> Tensor:
        return ops.attend_rows(
            query,
            sources,
            batch.query_starts,
            batch.lengths,
            scale=self.scale,
            value_size=self.value_size,
            sinks=self.sinks,
            max_queries=batch.extent.queries,
        )
