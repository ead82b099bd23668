"""A paged KV cache as pairs of tensors. A block is what the engine calls a page.

Indices are int32, or int64 at the cost of a conversion.
"""

import torch
from torch import Tensor

from octavo.ops.attention import (
    FP8_CACHES,
    HEAD_SIZES,
    KVCache,
    planes,
    rotate_and_cache,
    split_scratch,
)
from octavo.ops.compat.adapt import indices
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import registered

_DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2


def allocate_kv_cache(
    num_blocks: int,
    num_kv_heads: int,
    block_size: int,
    head_size: int,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
) -> tuple[Tensor, Tensor]:
    """Zeroed key and value caches, each `[num_blocks, num_kv_heads, block_size, head_size]`.

    Their strides depend on the device. Block and head sizes are multiples of 16, and heads have an
    upper limit. `dtype` is float32, bfloat16, float16, float8_e4m3fn or float8_e5m2.
    """
    sizes = num_blocks, num_kv_heads, block_size, head_size
    if min(sizes) < 1 or block_size % HEAD_SIZES.step or head_size not in HEAD_SIZES:
        raise ValueError(
            f"sizes must be positive, with block_size and head_size multiples of {HEAD_SIZES.step} "
            f"and head_size at most {HEAD_SIZES[-1]}, not {list(sizes)}"
        )
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype}")
    device = torch.device(device)
    layout = KVCache.allocate(1, num_kv_heads, block_size, head_size, dtype, device)
    keys, values = (_like(each, num_blocks, device) for each in (layout.keys, layout.values))
    return keys, values


def allocate_swap_space(cache: Tensor, num_blocks: int) -> Tensor:
    """Host memory in the layout of a key or value `cache`, for `swap_blocks`. Pinned, for a GPU."""
    return _like(cache, num_blocks, torch.device("cpu"), pinned=cache.is_cuda)


@registered("key_cache", "value_cache")
def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Write `[tokens, kv_heads, head_size]` keys and values to their slots. -1 is skipped.

    Slot `s` is token `s % block_size` of block `s // block_size`. An 8-bit cache holds `x / scale`,
    with one float32 scale or one for each head; other caches ignore the scales.
    """
    cache = _cache(key_cache, value_cache, kv_cache_dtype, k_scale, v_scale)
    rotate_and_cache(None, key, value, cache=cache, slots=indices(slot_mapping.flatten()))


@registered("out")
def paged_attention(
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    query_start_loc: Tensor | None = None,
) -> None:
    """Causal attention of `[tokens, heads, head_size]` queries, written to `out`.

    Sequence `s` has `seq_lens[s]` tokens in the blocks `block_tables[s]`. Its last is `query[s]`;
    or, for prompts, its last several are `query[query_start_loc[s] : query_start_loc[s + 1]]`.
    The kernels have no use for `max_seq_len`. The order is that of vLLM's `paged_attention_v1`.
    """
    cache = _cache(key_cache, value_cache, kv_cache_dtype, k_scale, v_scale)
    if key_cache.shape[1:3] != (num_kv_heads, block_size):
        raise ValueError(
            f"num_kv_heads and block_size are {num_kv_heads} and {block_size}, but the cache has "
            f"{key_cache.shape[1]} and {key_cache.shape[2]}"
        )
    if query_start_loc is not None:
        starts, max_queries = indices(query_start_loc), 0
    elif len(query) != len(seq_lens):
        raise ValueError("give one query for each sequence, or give query_start_loc")
    else:
        starts, max_queries = torch.arange(len(query) + 1, device=query.device, dtype=torch.int), 1
    sequences = indices(block_tables), starts, indices(seq_lens)
    options = scale, True, 0, 0.0, alibi_slopes, None, None, max_queries
    scratch = split_scratch(query)
    _C.attention(out, query, key_cache, value_cache, cache.scales, *sequences, *options, *scratch)


@registered("key_caches", "value_caches")
def copy_blocks(
    key_caches: list[Tensor], value_caches: list[Tensor], block_mapping: Tensor
) -> None:
    """In each layer's caches, copy block `s` to block `t` for each row `(s, t)` of `block_mapping`.

    No block may be both read and written.
    """
    pairs = indices(block_mapping)
    for cache in *key_caches, *value_caches:
        _check_layout(cache)
        _C.copy_pages(planes(cache), planes(cache), pairs.to(cache.device))


@registered("dst")
def swap_blocks(src: Tensor, dst: Tensor, block_mapping: Tensor) -> None:
    """Copy block `s` of `src` to block `t` of `dst` for each row `(s, t)` of `block_mapping`.

    They are caches on one device, or a cache and its `allocate_swap_space`. As on a GPU the copy
    is queued, synchronise before reading the host's side.
    """
    _check_layout(src)
    if dst.shape[1:] != src.shape[1:] or dst.stride()[2:] != src.stride()[2:]:
        raise ValueError("src and dst must have the same layout; use allocate_swap_space")
    pairs = indices(block_mapping).to(src.device if src.is_cuda else dst.device)
    _C.copy_pages(planes(dst), planes(src), pairs)


def _like(cache: Tensor, blocks: int, device: torch.device, pinned: bool = False) -> Tensor:
    """A zeroed cache in the layout of `cache`, with a head's blocks side by side.

    The result is not a view, since torch compiles writes to those badly.
    """
    _check_layout(cache)
    shape, area = (blocks, *cache.shape[1:]), cache.shape[2:].numel()
    strides = area, blocks * area, *cache.stride()[2:]
    made = torch.empty_strided(shape, strides, dtype=cache.dtype, device=device, pin_memory=pinned)
    return made.zero_()


def _check_layout(cache: Tensor) -> None:
    if cache.ndim != 4 or cache.stride()[2:] not in [(cache.shape[3], 1), (1, cache.shape[2])]:
        raise ValueError("this cache has a layout of its own; use one from allocate_kv_cache")


def _cache(keys: Tensor, values: Tensor, kind: str, *scales: Tensor | None) -> KVCache:
    if keys.ndim != 4 or keys.stride(3 if is_gpu(keys.device) else 2) != 1:
        raise ValueError("key_cache must be the first of the two caches from allocate_kv_cache")
    if kind != "auto" and FP8_CACHES.get(kind) != keys.dtype:
        raise ValueError(
            f"kv_cache_dtype is {kind!r}, but the cache is {keys.dtype}. Pass 'auto', or allocate "
            f"an 8-bit cache for one of {', '.join(FP8_CACHES)}."
        )
    if keys.itemsize > 1 or all(scale is None for scale in scales):
        return KVCache(keys, values)
    heads = keys.shape[1]
    given = [s.reshape(-1) for s in scales if isinstance(s, Tensor) and s.numel() in (1, heads)]
    if len(given) != 2:
        raise ValueError(f"k_scale and v_scale must both be tensors of one element, or of {heads}")
    both = torch.stack([scale.expand(heads) for scale in given])
    return KVCache(keys, values, both.to(keys.device, torch.float32))
