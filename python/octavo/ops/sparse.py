"""The ops that read a cache of rows: an indexer's choice of entries, and attention over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.devices import gpu_processors, is_gpu
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

ROW_WIDTHS = range(_C.STRIP, _C.MAX_ROW_WIDTH + 1, _C.STRIP)
"""The widths of a key that the kernels take."""

VALUE_SIZES = range(_C.STRIP, _C.MAX_VALUE_SIZE + 1, _C.STRIP)

SCORE_BYTES = 128 << 20
"""The most memory in which a GPU holds an indexer's scores, unless one token's need more."""

_MOST_PARTS = 64


class Selection(NamedTuple):
    """The entries of its own sequence that each token attends to."""

    indices: Tensor
    """`[tokens, any]` int32."""
    counts: Tensor
    """`[tokens]` int32: how many of a row's indices count."""


@dataclass(frozen=True)
class RowSource:
    """A paged cache of rows, and which of them a token reads.

    `keys` is `[pages, kv_heads, entries, width]`, with the width innermost. Entry `e` of sequence
    `s` is row `e % entries` of page `page_table[s, e // entries]`.
    """

    keys: Tensor
    page_table: Tensor
    values: Tensor | None = None
    """Like `keys`, in a width of their own. Without them, values are the keys' first channels."""
    ratio: int = 1
    """The tokens that an entry stands for. Position `p` sees the first `(p + 1) // ratio`."""
    window: int = 0
    """If not zero, a token reads only the last so many of the entries that it sees."""
    selection: Selection | None = None
    """If given, a token reads only these of the entries that it sees."""
    scales: Tensor | None = None
    """FP8's `[2, kv_heads]` float32 scales of `keys` and `values`. The cache holds `x / scale`."""


@replaceable
def select_entries(
    query: Tensor,
    weights: Tensor | None,
    source: RowSource,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    top_k: int,
    expand: bool = False,
    tail: bool = False,
    max_length: int = 0,
) -> Selection:
    """An indexer's choice: each token's `top_k` best entries of those that it sees, ascending.

    An entry scores the sum over heads of `weights * relu(query @ key)`, for `[tokens, heads,
    width]` queries and keys of one head. Of equal scores the earlier entry wins. Sequences are as
    in `attention`. A CPU takes float32.

    With `expand`, each entry is listed as its `source.ratio` tokens, and with `tail` the tokens of
    the unfinished group follow. The rest of a row is -1. `max_length`, if not zero, promises that
    no sequence is longer, which saves a GPU memory and launches.
    """
    if source.window or source.selection is not None:
        raise ValueError("select_entries: the source must have no window and no selection")
    tokens, ratio, device = len(query), source.ratio, query.device
    width = top_k * (ratio if expand else 1) + (ratio - 1 if tail else 0)
    indices = torch.empty(tokens, max(width, 0), dtype=torch.int32, device=device)
    counts = torch.empty(tokens, dtype=torch.int32, device=device)
    scores = None
    if is_gpu(device):
        most = source.page_table.shape[-1] * source.keys.shape[-2]
        most = max(min(most, max_length // ratio) if max_length and ratio > 0 else most, 1)
        at_once = min(max(SCORE_BYTES // (4 * most), 1), tokens)
        scores = query.new_empty((at_once, most), dtype=torch.float32)
    keys = source.keys, source.page_table, ratio
    options = top_k, expand, tail
    _C.select_entries(
        indices, counts, query, weights, *keys, query_starts, lengths, *options, scores
    )
    return Selection(indices, counts)


@replaceable
def attend_rows(
    query: Tensor,
    sources: Sequence[RowSource],
    query_starts: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    value_size: int | None = None,
    sinks: Tensor | None = None,
    max_queries: int = 0,
) -> Tensor:
    """Attend from `[tokens, heads, width]` queries to one source or two, in a single softmax.

    The result is `[tokens, heads, value_size]`, by default as wide as the source's values, or its
    keys. A token that reads nothing gets zeros. Sequences, `sinks` and `max_queries` are as in
    `attention`, and the mask is causal. A CPU takes float32.
    """
    if len(sources) not in (1, 2):
        raise ValueError(f"attend_rows: takes one source or two, not {len(sources)}")
    first = sources[0]
    if value_size is None:
        value_size = (first.keys if first.values is None else first.values).shape[-1]
    out = new_rows(query, query.shape[1], value_size)
    second = _fields(sources[1]) if len(sources) == 2 else (None,) * 4 + (1, 0, None, None)
    options = scale, sinks, max_queries, _split_scratch(out)
    _C.attend_rows(out, query, *_fields(first), *second, query_starts, lengths, *options)
    return out


def _fields(source: RowSource) -> tuple[Any, ...]:
    cache = source.keys, source.values, source.scales, source.page_table
    return *cache, source.ratio, source.window, *(source.selection or (None, None))


def _split_scratch(out: Tensor) -> Tensor | None:
    """The room in which a GPU splits entries over its blocks, if the step is small enough."""
    if not is_gpu(out.device):
        return None
    tokens, heads, size = out.shape
    rows = _C.SPLIT_ROWS * gpu_processors(out.device)
    parts = min(rows // max(tokens * heads, 1), _MOST_PARTS)
    shape = tokens, heads, parts, size + 4
    return out.new_empty(shape, dtype=torch.float32) if parts > 1 else None
