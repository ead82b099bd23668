"""The paged KV cache, and the ops that write and read it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.devices import gpu_processors, is_gpu
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.memory import lazy_zeros
from octavo.ops.runtime.native import _C

FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
"""The dtype of an 8-bit cache, by `kv_cache_dtype`."""

HEAD_SIZES = range(_C.STRIP, _C.MAX_HEAD_SIZE + 1, _C.STRIP)
"""The head sizes that the kernels take. A page's size is a multiple of the same step."""


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, each `[pages, kv_heads, page_size, head_size]`.

    Slot `s` is token `s % page_size` of page `s // page_size`. The strides depend on the device.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None
    """FP8's `[2, kv_heads]` float32 scales of keys and values. The cache holds `x / scale`."""

    @staticmethod
    def allocate(
        pages: int,
        kv_heads: int,
        page_size: int,
        head_size: int,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
    ) -> "KVCache":
        """A zeroed cache of any shape. `HEAD_SIZES` says which shapes the kernels take."""
        device = torch.device(device)
        # A head's pages lie side by side, so that consecutive pages read as one stream.
        shape = (2, kv_heads, pages, page_size, head_size)
        keys, values = lazy_zeros(shape, dtype, device).transpose(1, 2)
        return KVCache(as_keys(keys), values)

    def swap_space(self, pages: int) -> "KVCache":
        """Host memory in this cache's layout, which `copy_pages` can swap pages to and from."""
        _, kv_heads, page_size, head_size = self.keys.shape
        if not self.keys.is_cuda:
            return KVCache.allocate(pages, kv_heads, page_size, head_size, self.keys.dtype)
        shape = (2, kv_heads, pages, page_size, head_size)
        return KVCache(*torch.zeros(shape, dtype=self.keys.dtype, pin_memory=True).transpose(1, 2))


@replaceable
def rotate_and_cache(
    query: Tensor | None,
    key: Tensor,
    value: Tensor | None = None,
    *,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    cache: KVCache | None = None,
    slots: Tensor | None = None,
    normalize_values: bool = False,
) -> None:
    """Prepare `[tokens, heads, head_size]` projections for attention. Each stage is optional.

    1. RMSNorm of every query and key head, in place, by two float32 `norm_weights`.
    2. Rotary, in place. Row `positions[t]` of the float32 `cos_sin` holds cosines, then sines; its
       width is how many channels turn. `interleaved` pairs neighbouring channels, as GPT-J does.
    3. Keys and values go to their int32 `slots` in `cache`. A negative slot is skipped. Both
       saturate, and a value's NaN moves to its key, so that it cannot reach earlier tokens.
       With `normalize_values`, values are cached after an RMSNorm that has no weight. `value` is
       never changed, and may be `key` itself, as it is before its norm and rotary.
    """
    weights = norm_weights or (None, None)
    caches = (cache.keys, cache.values, cache.scales) if cache else (None, None, None)
    rotary = positions, cos_sin, interleaved
    _C.rotate_and_cache(query, key, value, *weights, eps, *rotary, *caches, slots, normalize_values)


@replaceable
def attention(
    query: Tensor,
    cache: KVCache,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    last_keys: Tensor | None = None,
    max_queries: int = 0,
    tickets: Tensor | None = None,
) -> Tensor:
    """Attend from `[tokens, heads, head_size]` queries to the cached keys of their sequences.

    Sequence `s` has `lengths[s]` tokens in the pages `page_table[s]`. The last of them are its
    queries, `query_starts[s]:query_starts[s + 1]`, of which it may have none. Indices are int32.
    Unless `causal`, queries may outnumber keys, as in cross-attention. With a `window`, a query
    sees only keys less than that far behind it.

    `sinks` gives each head one more float32 score in its softmax, which has no value. With
    `last_keys`, causal query `t` also sees the keys after its own up to `last_keys[t]`, as an
    image's tokens see each other. None may see further than the next of its sequence does.

    `max_queries`, if not zero, promises that no sequence has more queries; in decoding that saves
    a GPU launches. Passing `tickets` from `split_tickets` saves another, but two calls that share
    them must not run at once.
    """
    out = new_rows(query, *query.shape[1:])
    sequences = page_table, query_starts, lengths
    options = scale, causal, window, soft_cap, alibi_slopes, sinks, last_keys, max_queries
    scratch = split_scratch(query, tickets)
    _C.attention(out, query, cache.keys, cache.values, cache.scales, *sequences, *options, *scratch)
    return out


@replaceable
def copy_pages(target: KVCache, source: KVCache, pairs: Tensor) -> None:
    """For each int32 row `(s, t)` of `pairs`, copy page `s` of `source` to page `t` of `target`.

    The two may be one cache, if no page is both read and written. One may be the other's
    `swap_space`.
    """
    copy_tensor_pages(target.keys, source.keys, pairs)
    copy_tensor_pages(target.values, source.values, pairs)


def copy_tensor_pages(target: Tensor, source: Tensor, pairs: Tensor) -> None:
    """`copy_pages` for one `[pages, heads, entries, width]` tensor of a cache."""
    _C.copy_pages(planes(target), planes(source), pairs)


def split_tickets(device: torch.device) -> Tensor:
    """Split-K counters, which tell the last GPU block to merge. A kernel leaves them at zero."""
    return torch.zeros(_C.SPLIT_BLOCKS * gpu_processors(device), dtype=torch.int32, device=device)


def split_scratch(query: Tensor, tickets: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """The workspace and the tickets with which a GPU splits keys over its blocks."""
    if not is_gpu(query.device):
        return None, None
    shape = _C.SPLIT_ROWS * gpu_processors(query.device), query.shape[-1] + 4
    workspace = query.new_empty(shape, dtype=torch.float32)
    return workspace, split_tickets(query.device) if tickets is None else tickets


def as_keys(pages: Tensor) -> Tensor:
    """Empty pages, viewed as their device's kernels keep keys: on a CPU, channel by channel."""
    return pages if is_gpu(pages.device) else pages.view(pages.mT.shape).mT


def planes(cache: Tensor) -> Tensor:
    """A cache viewed as `[kv_heads, pages, elements]`, with elements in the order of memory."""
    in_order = cache if cache.stride(-1) == 1 else cache.mT
    return in_order.view(*cache.shape[:2], -1).transpose(0, 1)
