"""The references of the ops that write and read a paged cache."""

import torch
from torch import Tensor

from octavo.ops.attention import KVCache
from octavo.ops.reference.rowwise import norm

_SCORES_AT_ONCE = 1 << 24  # Bounds the memory of attention over a long context.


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
    if value is not None:  # A copy, since it may be the key.
        value = value.to(torch.float64, copy=True)
        if normalize_values:
            value *= value.square().mean(-1, keepdim=True).add(eps).rsqrt()
    for heads, weight in zip((query, key), norm_weights or (None, None), strict=True):
        if heads is None:
            continue
        x = heads.double() if weight is None else norm(heads.double(), weight, eps=eps)
        if cos_sin is not None:
            _rotate(x, cos_sin[positions], interleaved)
        heads.copy_(x)
    if cache is not None:
        assert value is not None and slots is not None
        kept, page_size = slots >= 0, cache.keys.shape[2]
        stored = key.where(~value.isnan(), value), value.where(~value.isnan(), 0)
        for (target, scales), source in zip(_with_scales(cache), stored, strict=True):
            limit = torch.finfo(target.dtype).max
            rows = (source[kept].double() / scales).clamp(-limit, limit).to(target.dtype)
            target[slots[kept] // page_size, :, slots[kept] % page_size] = rows


def rotate_rows(
    x: Tensor,
    out: Tensor | None = None,
    *,
    norm_size: int = 0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = False,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    rotary_start: int = 0,
    interleaved: bool = False,
    inverse: bool = False,
    cache: Tensor | None = None,
    cache_scales: Tensor | None = None,
    slots: Tensor | None = None,
) -> None:
    y = x.to(torch.float64, copy=True)
    if norm_size:
        weight = y.new_ones(norm_size) if weight is None else weight
        y[..., :norm_size] = norm(y[..., :norm_size], weight, bias, eps=eps, center=center)
    if cos_sin is not None:
        _rotate(y[..., rotary_start:], cos_sin[positions], interleaved, inverse)
    if out is not None:
        out.copy_(y)
    if cache is not None:
        assert slots is not None
        kept, entries, limit = slots[slots >= 0], cache.shape[2], torch.finfo(cache.dtype).max
        rows = y[slots >= 0] / (1 if cache_scales is None else cache_scales[:, None])
        cache[kept // entries, :, kept % entries] = rows.clamp(-limit, limit).to(cache.dtype)


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool, inverse: bool = False) -> None:
    """Turn the first channels of float64 heads in place, by each token's row of `cos_sin`."""
    turn = torch.complex(*cos_sin.double()[:, None].chunk(2, -1))
    part = x[..., : cos_sin.shape[1]]
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(a, b) * (turn.conj() if inverse else turn)
    a.copy_(turned.real)
    b.copy_(turned.imag)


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
    out = torch.zeros_like(query)
    _, kv_heads, page_size, _ = cache.keys.shape
    starts = query_starts.tolist()
    for pages, start, end, length in zip(
        page_table, starts[:-1], starts[1:], lengths.tolist(), strict=True
    ):
        if start == end:
            continue
        first = length - (end - start)
        at = torch.arange(max(first - window + 1, 0) if window else 0, length, device=query.device)
        keys, values = (
            stored[pages[at // page_size], :, at % page_size].double().mul(scales)
            for stored, scales in _with_scales(cache)
        )
        step = max(_SCORES_AT_ONCE // max(query.shape[1] * len(at), 1), 1)
        for rows in torch.arange(start, end, device=query.device).split(step):
            groups = query[rows].double().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", groups, keys) * scale
            ahead = at - (rows - start + first)[:, None]
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None:
                scores += alibi_slopes.double().view(kv_heads, -1, 1, 1) * ahead
            if causal:
                in_span = False if last_keys is None else at <= last_keys[rows, None]
                scores.masked_fill_(~((ahead <= 0) | in_span), -torch.inf)
            if window:
                scores.masked_fill_(ahead <= -window, -torch.inf)
            if sinks is not None:
                column = sinks.double().view(kv_heads, -1, 1, 1).expand(-1, -1, len(rows), 1)
                scores = torch.cat([scores, column], -1)
            attended = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(at)], values)
            out[rows] = attended.flatten(1, 2).to(out.dtype)
    return out


def copy_pages(target: KVCache, source: KVCache, pairs: Tensor) -> None:
    target.keys[pairs[:, 1]] = source.keys[pairs[:, 0]]
    target.values[pairs[:, 1]] = source.values[pairs[:, 0]]


def _with_scales(cache: KVCache) -> list[tuple[Tensor, Tensor | int]]:
    scales = (1, 1) if cache.scales is None else cache.scales[..., None].unbind()
    return [(cache.keys, scales[0]), (cache.values, scales[1])]
