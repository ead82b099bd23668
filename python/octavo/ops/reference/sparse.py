"""The ops of `octavo.ops.sparse` in plain torch. `octavo.ops.reference` offers them."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from octavo.ops.sparse import RowSource, Selection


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
    ratio, spread = source.ratio, source.ratio if expand else 1
    shape = len(query), top_k * spread + (ratio - 1 if tail else 0)
    indices = query.new_full(shape, -1, dtype=torch.int32)
    for token, sequence, position in _queries(query_starts, lengths):
        keys, _ = _read(source, token, sequence, position)
        scores = (keys[:, 0] @ query[token].double().T).relu()
        scores = scores.sum(1) if weights is None else scores @ weights[token].double()
        ranked = scores.masked_fill(scores.isnan(), torch.inf).argsort(descending=True, stable=True)
        kept = [e * spread + i for e in sorted(ranked[:top_k].tolist()) for i in range(spread)]
        if tail:
            kept += range(len(keys) * ratio, position + 1)
        indices[token, : len(kept)] = indices.new_tensor(kept)
    return Selection(indices, (indices >= 0).sum(1, dtype=torch.int32))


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
    first = sources[0]
    size = value_size or (first.keys if first.values is None else first.values).shape[-1]
    out, kv_heads = query.new_zeros(*query.shape[:2], size), first.keys.shape[1]
    for token, sequence, position in _queries(query_starts, lengths):
        read = (_read(source, token, sequence, position) for source in sources)
        keys, values = map(torch.cat, zip(*read, strict=True))
        groups = query[token].double().unflatten(0, (kv_heads, -1))
        scores = torch.einsum("hgd,khd->hgk", groups, keys) * scale
        if sinks is not None:
            scores = torch.cat([scores, sinks.double().view(kv_heads, -1, 1)], -1)
        weights = scores.softmax(-1)[..., : len(keys)]
        out[token] = torch.einsum("hgk,khd->hgd", weights, values[..., :size]).flatten(0, 1)
    return out


def _queries(query_starts: Tensor, lengths: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each token that a sequence owns, with that sequence and its position."""
    ends = lengths.tolist()
    for sequence, (start, end) in enumerate(pairwise(query_starts.tolist())):
        for token in range(start, end):
            yield token, sequence, ends[sequence] - (end - token)


def _read(source: RowSource, token: int, sequence: int, position: int) -> tuple[Tensor, Tensor]:
    """The keys and values that a token reads, each `[entries, kv_heads, width]`."""
    seen, each = (position + 1) // source.ratio, source.keys.shape[2]
    if source.selection is None:
        first = max(seen - source.window, 0) if source.window else 0
        at = torch.arange(first, seen, device=source.keys.device)
    else:
        at = source.selection.indices[token, : int(source.selection.counts[token])]

    def rows(cache: Tensor, part: int) -> Tensor:
        stored = cache[source.page_table[sequence, at // each], :, at % each].double()
        return stored if source.scales is None else stored * source.scales[part, :, None]

    keys = rows(source.keys, 0)
    return keys, keys if source.values is None else rows(source.values, 1)
