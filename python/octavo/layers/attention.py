"""Attention over the paged KV cache."""

from torch import Tensor, nn

from octavo import ops
from octavo.core.step import CacheGroup
from octavo.layers.base import Batch
from octavo.layers.rotary import Rotary
from octavo.weights.repository import LoadError


class PagedAttention(nn.Module):
    """From the fused QKV projection to the input of the output projection.

    It states what it caches; the runner then gives it a `cache` and the number of its `group`.
    """

    cache: ops.KVCache
    group: int

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        scale: float,
        rotary: Rotary | None = None,
        window: int = 0,
    ) -> None:
        super().__init__()
        if head_size % 16 or not 0 < head_size <= 256:
            raise LoadError(f"head size {head_size} is not implemented; multiples of 16 to 256 are")
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.scale = scale
        self.rotary = rotary
        self.caches = CacheGroup(window)

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        by_head = qkv.unflatten(1, (-1, self.head_size))
        query, key, value = by_head.split([self.heads, self.kv_heads, self.kv_heads], dim=1)
        ops.rotate_and_cache(
            query,
            key,
            value,
            positions=batch.positions,
            cos_sin=self.rotary.cos_sin if self.rotary else None,
            cache=self.cache,
            slots=batch.cache_slots[self.group],
        )
        out = ops.attention(
            query,
            self.cache,
            batch.page_tables[self.group],
            batch.query_starts,
            batch.lengths,
            scale=self.scale,
            window=self.caches.window,
        )
        return out.flatten(1)
