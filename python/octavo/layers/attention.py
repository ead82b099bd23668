"""Attention over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.core.cache_spec import AnyCacheSpec, CachePart, CrossCache, FullCache, WindowCache
from octavo.layers.attention_backends import Native, has_kernels
from octavo.layers.base import Batch, CachingLayer
from octavo.layers.norm import Norm
from octavo.layers.rotary import Rotary, turning
from octavo.ops.attention import as_keys
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError


class PagedAttention(CachingLayer):
    """Self-attention, from the fused QKV projection to the input of the output projection.

    A projection holds all queries, then all keys, then all values; or, if `interleaved`, each KV
    head's queries, key and value in turn. That order is undone here and not in the weights, so
    quantised formats and adapters need know nothing of it. With `keys_as_values` it has no values:
    those are the keys before their norm and rotary.

    `value_norm` is an RMSNorm of the values that has no weight. `bidirectional_spans` makes the
    layer follow `Batch.last_keys`.
    """

    cache: ops.KVCache
    group: int
    backend = Native()

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        scale: float,
        rotary: Rotary | None = None,
        causal: bool = True,
        window: int = 0,
        soft_cap: float = 0.0,
        alibi_slopes: tuple[float, ...] = (),
        head_norms: tuple[Norm, ...] = (),
        value_norm: bool = False,
        keys_as_values: bool = False,
        sinks: bool = False,
        bidirectional_spans: bool = False,
        interleaved: bool = False,
        name: str = "",
    ) -> None:
        super().__init__()
        if head_size < 1:
            raise LoadError(f"head size {head_size} is not positive; mend config.json")
        if kv_heads < 1 or heads % kv_heads:
            raise LoadError(f"{heads} heads cannot share {kv_heads} KV heads; mend config.json")
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_size = head_size
        self.scale = scale
        self.rotary = rotary
        self.causal = causal
        self.window = window
        self.soft_cap = soft_cap
        self.alibi_slopes = alibi_slopes
        self.query_norm = head_norms[0] if head_norms else None
        self.key_norm = head_norms[1] if head_norms else None
        self.value_norm = value_norm
        self.keys_as_values = keys_as_values
        self.has_sinks = sinks
        self.bidirectional_spans = bidirectional_spans
        self.interleaved = interleaved
        self.name = name
        self._stored_heads, self._held_heads = heads, slice(None)
        self._stored_kv_heads, self._held_kv_heads = kv_heads, slice(None)

    @property
    def weight_count(self) -> int:
        return self.heads if self.has_sinks else 0

    @property
    def takes_long_chunks(self) -> bool:
        """Whether it has no mask or bias that keeps every chunk from cuDNN."""
        plain = self.causal and not (self.soft_cap or self.alibi_slopes)
        return plain and self.backend.name == "native" and has_kernels(self.head_size)

    @property
    def cache_spec(self) -> AnyCacheSpec:
        parts = (CachePart(self.kv_heads, self.head_size),) * 2  # Keys and values.
        return WindowCache(self.window, parts=parts) if self.window else FullCache(parts=parts)

    def bind_cache(self, parts: Sequence[Tensor], group: int) -> None:
        keys, values = parts
        scales = self.kv_scales if keys.itemsize == 1 else None
        self.cache, self.group = ops.KVCache(as_keys(keys), values, scales), group

    def copy_pages(self, pairs: Tensor) -> None:
        ops.copy_pages(self.cache, self.cache, pairs)

    def keep_heads(self, heads: range, kv_heads: range) -> None:
        """Keep only one rank's heads. The projection is then no longer interleaved."""
        self.heads, self.kv_heads, self.interleaved = len(heads), len(kv_heads), False
        self._held_heads = slice(heads.start, heads.stop)
        self.alibi_slopes = self.alibi_slopes[self._held_heads]
        self._held_kv_heads = slice(kv_heads.start, kv_heads.stop)

    def load(self, loader: Loader) -> None:
        scales = loader.kv_scales(self.name, self._stored_kv_heads)
        self.kv_scales = None if scales is None else scales[:, self._held_kv_heads].contiguous()
        slopes = torch.tensor(self.alibi_slopes, dtype=torch.float32, device=loader.device)
        self._slopes = slopes if self.alibi_slopes else None
        self._sinks = None
        if self.has_sinks:
            self._sinks = loader.vector(f"{self.name}.sinks", self._stored_heads)[self._held_heads]

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        return self.attend(*self._split(qkv), batch).flatten(1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        """Cache the keys and values, and attend. All three are `[tokens, heads, head_size]`.

        Norms and rotary change `query` and `key` in place.
        """
        self._store(query, key, value, batch)
        return self.read(query, batch)

    def write_cache(self, qkv: Tensor, batch: Batch) -> None:
        """Cache a projection's keys and values, and attend to nothing."""
        self._store(None, *self._split(qkv)[1:], batch)

    def _store(self, query: Tensor | None, key: Tensor, value: Tensor, batch: Batch) -> None:
        norm_weights, eps = None, 1e-6
        if self.query_norm and self.key_norm:
            norm_weights = self.query_norm.weight, self.key_norm.weight
            eps = self.query_norm.spec.eps
        self.backend.write(
            query,
            key,
            value,
            norm_weights=norm_weights,
            eps=eps,
            **turning(self.rotary, batch),
            cache=self.cache,
            slots=batch.slot_mapping[self.group],
            normalize_values=self.value_norm,
        )

    def read(self, query: Tensor, batch: Batch) -> Tensor:
        """Attend from queries that are normed and rotated to a cache that has this step's keys."""
        return self.backend.attend(
            query,
            self.cache,
            batch,
            self.group,
            scale=self.scale,
            causal=self.causal,
            window=self.window,
            soft_cap=self.soft_cap,
            alibi_slopes=self._slopes,
            sinks=self._sinks,
            last_keys=batch.last_keys if self.bidirectional_spans else None,
        )

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size, kv_heads = self.head_size, self.kv_heads
        if self.keys_as_values:
            query, key = qkv.unflatten(1, (-1, size)).split([self.heads, kv_heads], dim=1)
            return query, key, key
        if not self.interleaved or kv_heads == 1:
            return qkv.unflatten(1, (-1, size)).split([self.heads, kv_heads, kv_heads], dim=1)
        by_kv_head = qkv.unflatten(1, (kv_heads, -1))
        query, key, value = by_kv_head.split([self.heads // kv_heads * size, size, size], dim=2)
        if self.heads == kv_heads:
            return query, key, value
        # No one stride steps over query heads that come in groups.
        gathered = torch.empty(query.shape, dtype=qkv.dtype, device=qkv.device)
        ops.copy(gathered, query)
        return gathered.view(-1, self.heads, size), key, value


class SharedCacheAttention(nn.Module):
    """Attention that has only queries, and reads the cache of an earlier layer.

    Its rotary table, mask, scale and backend are also those of that `source`.
    """

    def __init__(self, source: PagedAttention, query_norm: Norm | None = None) -> None:
        super().__init__()
        self.query_norm = query_norm
        self._source = (source,)  # In a tuple, so that it does not become a child of this module.

    @property
    def source(self) -> PagedAttention:
        return self._source[0]

    def forward(self, query: Tensor, batch: Batch) -> Tensor:
        source, norm = self.source, self.query_norm
        query = query.unflatten(1, (-1, source.head_size))
        normed = {"norm_weights": (norm.weight,) * 2, "eps": norm.spec.eps} if norm else {}
        # With no cache, the op treats a key as it does a query.
        source.backend.write(None, query, None, **normed, **turning(source.rotary, batch))
        return source.read(query, batch).flatten(1)


class CrossAttention(PagedAttention):
    """Attention to an encoder's states, which are cached once, before a sequence's first step."""

    def __init__(self, heads: int, head_size: int, name: str) -> None:
        super().__init__(heads, heads, head_size, scale=head_size**-0.5, causal=False, name=name)

    @property
    def cache_spec(self) -> AnyCacheSpec:
        return CrossCache(parts=super().cache_spec.parts)

    def write(self, keys_and_values: Tensor, slots: Tensor) -> None:
        key, value = keys_and_values.unflatten(1, (2, self.heads, -1)).unbind(1)
        self.backend.write(None, key, value, cache=self.cache, slots=slots)

    def forward(self, query: Tensor, batch: Batch) -> Tensor:
        reach = batch.page_tables[self.group].shape[1] * self.cache.keys.shape[2]
        encoded = replace(
            batch, lengths=batch.source_lengths, extent=batch.extent._replace(length=reach)
        )
        query = query.unflatten(1, (self.heads, -1))
        return self.backend.attend(
            query, self.cache, encoded, self.group, scale=self.scale, causal=False
        ).flatten(1)
