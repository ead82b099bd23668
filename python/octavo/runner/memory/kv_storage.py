"""The memory behind the page pool, and which layers share which part of it."""

from collections import Counter
from dataclasses import replace
from itertools import zip_longest

import torch

from octavo import ops
from octavo.core.options import CacheOptions
from octavo.core.step import CacheGroup
from octavo.layers.attention import CrossAttention, PagedAttention
from octavo.layers.attention_backends import Native, Needs, choose_backend
from octavo.models.model import Model
from octavo.ops.attention import FP8_CACHES
from octavo.runner.device import upload
from octavo.runner.memory.host import describe_bytes
from octavo.weights.repository import LoadError

DEFAULT_CPU_BYTES = 4 << 30
# A small model on a large GPU would get tens of millions of pages, each with its bookkeeping.
_MOST_DEFAULT_PAGES = 1 << 20


def cache_groups(model: Model) -> tuple[CacheGroup, ...]:
    """Each kind of attention layer makes groups of equal size, give or take a layer."""
    return tuple(kind for kind in _all_groups(model) if kind is not None)


def _all_groups(model: Model) -> list[CacheGroup | None]:
    counts = Counter(map(_kind, _attention_layers(model)))
    size = _group_size(list(counts.values()))
    return [kind for kind, count in counts.items() for _ in range(0, count, size)]


def _kind(layer: PagedAttention) -> CacheGroup | None:
    """None for cross-attention, which caches none of the sequence's own tokens."""
    return None if isinstance(layer, CrossAttention) else layer.caches


class KVStorage:
    """Deals a model's attention layers out to the groups of their kind, or else to a full one.

    The i-th layers of all groups share one tensor. A page therefore has the same size in every
    group, and can pass from one to another through the one pool.
    """

    def __init__(
        self,
        model: Model,
        groups: tuple[CacheGroup, ...],
        options: CacheOptions,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.cross_groups = _all_groups(model).count(None)
        kinds = [*groups, *[None] * self.cross_groups]
        self._members: list[list[PagedAttention]] = [[] for _ in kinds]
        for layer in _attention_layers(model):
            kind = _kind(layer) if _kind(layer) in kinds else CacheGroup()
            own = (self._members[i] for i, group in enumerate(kinds) if group == kind)
            min(own, key=len).append(layer)
        self._caches: list[ops.KVCache] = []
        self._options = options
        self._device = device
        self.dtype = FP8_CACHES.get(options.kv_cache_dtype, dtype)
        channels = sum(layer.kv_heads * layer.head_size for layer in max(self._members, key=len))
        self.page_bytes = 2 * channels * options.block_size * self.dtype.itemsize

    def choose_backend(self, asked: str) -> Native:
        """Give each layer the attention backend that all of them can use."""
        layers = [layer for members in self._members for layer in members]
        shared = self.dtype, self._options.block_size, self._device
        backend = choose_backend(asked, (Needs(layer.head_size, *shared) for layer in layers))
        for layer in layers:
            layer.backend = backend
        return backend

    def allocate(self, pages: int) -> None:
        """Give each layer its cache."""
        self._caches = []
        for layers in zip_longest(*self._members):
            first = next(filter(None, layers))
            shape = pages, first.kv_heads, self._options.block_size, first.head_size
            self._caches.append(cache := ops.KVCache.allocate(*shape, self.dtype, self._device))
            for group, layer in enumerate(layers):
                if layer is not None:
                    scales = layer.kv_scales if self.dtype.itemsize == 1 else None
                    layer.cache, layer.group = replace(cache, scales=scales), group

    def copy_pages(self, pairs: list[int]) -> None:
        if pairs:
            listed = upload(pairs, self._device).view(-1, 2)
            for cache in self._caches:
                ops.copy_pages(cache, cache, listed)


def count_pages(
    options: CacheOptions, page_bytes: int, least: int, free: int, gpu_share: int | None = None
) -> int:
    """The size of the pool, given the memory that the weights leave free."""
    default = min(DEFAULT_CPU_BYTES, free // 2)
    if gpu_share is not None:
        default = min(gpu_share, _MOST_DEFAULT_PAGES * page_bytes)
    size = options.kv_cache_memory_bytes or default
    pages = options.num_gpu_blocks_override or size // page_bytes
    if pages * page_bytes > free:
        raise LoadError(
            f"a KV cache of {describe_bytes(pages * page_bytes)} does not fit in the "
            f"{describe_bytes(free)} that the weights leave free; lower "
            f"kv_cache_memory_bytes or num_gpu_blocks_override"
        )
    if pages < least:
        raise LoadError(
            f"the KV cache needs at least {least * page_bytes} bytes and has "
            f"{pages * page_bytes}; raise kv_cache_memory_bytes, or free some memory"
        )
    return pages


def _attention_layers(model: Model) -> list[PagedAttention]:
    return [module for module in model.modules() if isinstance(module, PagedAttention)]


def _group_size(counts: list[int]) -> int:
    """The most layers to a group that leave at most an eighth of the cache unused.

    Each group costs the scheduler a page table, and exact groups can be many: Gemma 3's 29 windowed
    and 5 full layers would make 34.
    """
    sizes = range(1, min(counts) + 1)
    return max(size for size in sizes if 8 * sum(-n % size for n in counts) <= sum(counts))
