"""The trials of the ops that write and read a paged cache."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import Trial
from octavo.ops.checks.trials.inputs import Inputs, named


class AttentionShape(NamedTuple):
    """The properties of a layer that decide which attention kernel it runs."""

    group: int = 2
    """The query heads to a KV head."""
    head_size: int = 64
    page_size: int = 16
    cache_dtype: torch.dtype | None = None
    causal: bool = True
    window: bool = False
    soft_cap: float = 0.0
    alibi: bool = False
    sinks: bool = False
    spans: bool = False
    value_norm: bool = False


def rotate_and_cache(shape: AttentionShape, make: Inputs) -> Trial:
    size = shape.head_size
    return named(
        "rotate_and_cache",
        *(make.floats(3, heads, size) for heads in (2 * shape.group, 2, 2)),
        norm_weights=tuple(make.floats(size, dtype=torch.float32) for _ in "qk"),
        positions=make.tensor([0, 7, 3]),
        cos_sin=make.floats(8, size, dtype=torch.float32),
        cache=make.cache(shape.cache_dtype, 2, shape.page_size, size),
        slots=make.tensor([5, -1, shape.page_size + 9]),
        normalize_values=shape.value_norm,
    )


def rotate_rows(cache_dtype: torch.dtype | None, make: Inputs) -> Trial:
    """A latent vector's norm, and the rotary of the key beside it."""
    x, cache = make.floats(5, 1, 576), make.floats(2, 1, 16, 576, dtype=cache_dtype)
    return named(
        "rotate_rows",
        *(x, torch.zeros_like(x)),
        norm_size=512,
        weight=make.parameters(512),
        rotary_start=512,
        positions=make.tensor([0, 7, 3, 1, 2]),
        cos_sin=make.parameters(8, 64),
        interleaved=True,
        cache=cache,
        cache_scales=make.parameters(1).sigmoid() if cache.itemsize == 1 else None,
        slots=make.tensor([5, -1, 25, 0, 31]),
    )


def attention(shape: AttentionShape, queries: int, length: int, make: Inputs) -> Trial:
    """One sequence with so many queries and keys, beside one that decodes."""
    pages, heads = -(-length // shape.page_size), 2 * shape.group
    cache = make.cache(shape.cache_dtype, 2 * pages, shape.page_size, shape.head_size)
    table = make.normal(2 * pages).argsort().view(2, pages).tolist()
    last_keys = [0] * (queries // 4) + [length - 2] * (queries - queries // 4) + [0]
    return named(
        "attention",
        make.floats(queries + 1, heads, shape.head_size) * 2,
        cache,
        *map(make.tensor, (table, [0, queries, queries + 1], [length, 18])),
        scale=shape.head_size**-0.5,
        causal=shape.causal,
        window=shape.window * (length * 3 // 4),
        soft_cap=shape.soft_cap,
        alibi_slopes=make.floats(heads).float().abs() / 64 if shape.alibi else None,
        sinks=make.parameters(heads) + 5 if shape.sinks else None,
        last_keys=make.tensor(last_keys) if shape.spans else None,
        max_queries=queries,
    )


def pool_groups(width: int, ratio: int, overlap: bool, make: Inputs) -> Trial:
    """A chunk that starts within a group and goes on in the next page, beside one that decodes.

    With `overlap` it is gated and rotates as in DeepSeek-V4, and otherwise it takes means.
    """
    size, channels = max(ratio, 16), width * (1 + overlap)
    at = [(0, position) for position in range(size - 3, size + 6)] + [(1, 2 * size - 1)]
    tables = [[3, 0], [1, 2]], [[0, 2], [3, 1]]
    slots = ([table[s][p // size] * size + p % size for s, p in at] for table in tables)
    values, gates = make.rows(len(at), 2 * channels).chunk(2, 1)
    gated = {"position_bias": make.parameters(ratio, channels), "interleaved": True}
    return named(
        "pool_groups",
        values,
        gates if overlap else None,
        make.floats(4, 1, size, 2 * channels),
        make.floats(4, 1, size // ratio, width),
        *map(make.tensor, ([p for _, p in at], *slots, tables[0], [0, len(at) - 1, len(at)])),
        overlap=overlap,
        norm_weight=make.parameters(width),
        cos_sin=make.parameters(2 * size, 16),
        **(gated | {"trailing": True} if overlap else {"step_angles": True}),
    )


def select_entries(heads: int, width: int, cache_dtype: torch.dtype | None, make: Inputs) -> Trial:
    """A chunk and a decode, in whole numbers: no rounding can then change an entry's rank."""

    def call(op: Any, query: Tensor, weights: Tensor, keys: Tensor, *layout: Tensor) -> Any:
        source = ops.RowSource(keys, layout[0], ratio=2)
        return op(query, weights, source, *layout[1:], top_k=21, expand=True, tail=True)

    query, weights = make.rows(3, heads * width).view(3, heads, -1), make.rows(3, heads)
    keys = make.floats(40, 1, 8, width).round().to(cache_dtype or make.dtype)
    table = [list(range(39, -1, -1)), list(range(40))]
    layout = map(make.tensor, (table, [0, 2, 3], [601, 18]))
    args = query.round(), weights.round(), keys, *layout
    return Trial(partial(call, ops.select_entries), partial(call, reference.select_entries), args)


def attend_rows(
    shape: tuple[int, int, int], cache_dtype: torch.dtype | None, sparse: bool, make: Inputs
) -> Trial:
    """A chunk beside a decode whose entries are split. `shape` is the heads, keys and values.

    If `sparse`, tokens attend to a selection, a window and sinks, and narrow values lie apart.
    """
    (heads, width, value_size), fp8 = shape, cache_dtype is not None and cache_dtype.itemsize == 1

    def call(op: Any, query: Tensor, keys: Tensor, table: Tensor, *rest: Tensor) -> Tensor:
        starts, lengths, sinks, scales, *selection = rest
        values = keys[1:] if sparse and width == value_size <= 256 else None
        source = ops.RowSource(keys[:-1], table, values, scales=scales if fp8 else None)
        sources, options = [source], {"scale": width**-0.5, "value_size": value_size}
        if sparse:
            chosen = replace(source, selection=ops.Selection(*selection))
            sources, options = [replace(source, window=9), chosen], options | {"sinks": sinks}
        return op(query, sources, starts, lengths, **options)

    query = 2 * make.rows(4, heads * width).view(4, heads, -1)
    keys = make.floats(18, 1, 16, width, dtype=cache_dtype)
    layout = [list(range(17)), list(range(16, -1, -1))], [0, 3, 4], [18, 270]
    selection = [list(range(0, 270, 3))] * 4, [6, 0, 2, 90]
    floats = make.parameters(heads) + 2, make.parameters(2, 1).sigmoid() + 0.5
    args = query, keys, *map(make.tensor, layout), *floats, *map(make.tensor, selection)
    return Trial(partial(call, ops.attend_rows), partial(call, reference.attend_rows), args)
