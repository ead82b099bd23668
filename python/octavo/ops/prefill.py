"""Attention for long chunks of prompts on Hopper, by cuDNN.

cuDNN, as torch has it, knows no pages, and its causal mask is a square. So a chunk's keys are
copied out in pieces: a causal square that ends with the chunk, and unmasked spans of the prefix
before it. The results are merged by their log-sum-exps.

It also makes a plan for each shape that it meets, which takes far longer than a step and is never
freed. So every size here is a few `GRANULE`s, which leaves 33 shapes. A square starts at a multiple
of that, and the queries that fill it up before and after the chunk are computed and dropped.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.attention import KVCache, attention
from octavo.ops.rowwise import new_rows
from octavo.ops.runtime import choices, fallbacks, invariance
from octavo.ops.runtime.native import _C

KERNEL = "cudnn_attention"
GRANULE = 1024
MOST_GRANULES = 8
"""Of queries in one call."""
_SPANS = 16, 4, 1  # In granules.
_MOST_PADDING = 1.4  # The work that cuDNN may be given, over the work that is needed.

_cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
_logger = logging.getLogger("octavo")


class Chunk(NamedTuple):
    """The tokens that one sequence computes in a step."""

    sequence: int
    row: int
    """The first one's row in the step."""
    start: int
    """The first one's position."""
    tokens: int

    @property
    def prefix(self) -> int:
        """The keys before its square."""
        return self.start // GRANULE * GRANULE


def long_chunks(starts: Sequence[int], counts: Sequence[int]) -> list[Chunk]:
    """The chunks of a step that would not be mostly padding for cuDNN."""
    if max(counts, default=0) <= GRANULE // 2:
        return []
    sequences = enumerate(zip(accumulate(counts, initial=0), starts, counts, strict=False))
    chunks = (Chunk(index, *rest) for index, rest in sequences if rest[2] > GRANULE // 2)
    return [c for c in chunks if sum(map(_padded_work, _pieces(c))) <= _MOST_PADDING * _work(c)]


def kind(heads: int, kv_heads: int, head_size: int, cached: torch.dtype) -> str:
    """The key of a layer's attention among timed choices."""
    return f"attention-{heads}x{kv_heads}x{head_size}-{cached}"


def options_at(size: int) -> list[str]:
    """The two kernels, with the rule's first, for the work of a whole prompt of `size` tokens."""
    return ["cudnn", "native"] if size >= 2 * GRANULE else ["native", "cudnn"]


def is_available(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Whether cuDNN may take such heads. Its pieces follow the chunk, so it is not invariant."""
    if fallbacks.is_withdrawn(KERNEL) or fallbacks.in_torch() or invariance.required():
        return False
    return dtype.itemsize == 2 and _has_cudnn(device, dtype, head_size)


def chosen(chunks: Sequence[Chunk], query: Tensor, cache: KVCache, **options: Any) -> list[Chunk]:
    """Those of `long_chunks` that cuDNN should take, given the options of `attention`."""
    plain = options.get("causal", True) and options["scale"] > 0 and not options.get("soft_cap")
    if not plain or any(options.get(name) is not None for name in ("alibi_slopes", "last_keys")):
        return []
    if not is_available(query.device, query.dtype, query.shape[2]):
        return []
    if query.is_cuda and torch.cuda.is_current_stream_capturing():
        return []  # A graph serves other chunks too.
    key = kind(query.shape[1], cache.keys.shape[1], query.shape[2], cache.keys.dtype)

    def suits(chunk: Chunk) -> bool:
        if 0 < options.get("window", 0) < chunk.start + chunk.tokens:
            return False
        size = isqrt(_work(chunk))
        return choices.choose(key, size, options_at(size)) == "cudnn"

    return list(filter(suits, chunks))


def attend(
    chunks: Sequence[Chunk],
    query: Tensor,
    cache: KVCache,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    **options: Any,
) -> Tensor:
    """`attention`, with cuDNN for the `chunks` and Octavo's kernel for the other sequences."""
    if not chunks:
        return attention(query, cache, page_table, query_starts, lengths, **options)
    if sum(chunk.tokens for chunk in chunks) == len(query):
        out = new_rows(query, *query.shape[1:])
    else:
        others = lengths.clone()
        for chunk in chunks:  # The kernel skips a causal sequence with fewer keys than queries.
            others[chunk.sequence].zero_()
        out = attention(query, cache, page_table, query_starts, others, **options)
    for piece in (piece for chunk in chunks for piece in _pieces(chunk)):
        pages = page_table[piece.sequence]
        _attend_piece(out, query, cache, pages, piece, options["scale"], options.get("sinks"))
    return out


def attend_or_withdraw(chunks: Sequence[Chunk], *arguments: Any, **options: Any) -> Tensor:
    """`attend`, which gives cuDNN up if it fails. A check must not use this, or it would pass."""
    if chunks and not fallbacks.is_withdrawn(KERNEL):
        try:
            return attend(chunks, *arguments, **options)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # It may have no plan for a shape that no check has tried.
            fallbacks.withdraw(KERNEL)
            cause = str(error).partition("\n")[0]
            _logger.warning("cuDNN's attention failed (%s). Using Octavo's kernel instead.", cause)
    return attention(*arguments, **options)


def gather_keys(
    cache: KVCache, pages: Tensor, first: int, tokens: int, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A sequence's keys and values from `first` on, each `[tokens, kv_heads, head_size]`.

    Those from `length` on are zeros.
    """
    _, kv_heads, _, size = cache.keys.shape
    keys, values = (pages.new_empty(tokens, kv_heads, size, dtype=dtype) for _ in "kv")
    _C.gather_keys(keys, values, cache.keys, cache.values, cache.scales, pages, first, length)
    return keys, values


def _attend_piece(
    out: Tensor,
    query: Tensor,
    cache: KVCache,
    pages: Tensor,
    piece: Chunk,
    scale: float,
    sinks: Tensor | None,
) -> None:
    end, own = piece.start + piece.tokens, out[piece.row : piece.row + piece.tokens]

    def part(queries: Tensor, first: int, keys: int, causal: bool) -> tuple[Tensor, Tensor]:
        heads = queries, *gather_keys(cache, pages, first, keys, end, query.dtype)
        by_head = (each[None].transpose(1, 2) for each in heads)
        sums, lse, *_ = _cudnn(*by_head, None, True, 0.0, causal, False, scale=scale)
        skipped = piece.start - first if causal else 0
        rows = slice(skipped, skipped + piece.tokens)
        # Some versions of torch give the log-sum-exp a last axis of 1.
        return sums[0].transpose(0, 1)[rows], lse.reshape(sums.shape[1:3]).T[rows]

    merged: tuple[Tensor | None, ...] = None, None if sinks is None else sinks.expand(own.shape[:2])
    if piece.prefix:
        queries = _rows_around(query, piece, 0, _whole(piece.tokens))
        for first, keys in _spans(piece.prefix):
            earlier, shapes = merged, (own.shape, own.shape[:2])
            merged = tuple(own.new_empty(shape, dtype=torch.float32) for shape in shapes)
            _C.merge_attention(*merged, *part(queries, first, keys, False), *earlier)
    side = _whole(end - piece.prefix)
    queries = _rows_around(query, piece, piece.start - piece.prefix, side)
    _C.merge_attention(own, None, *part(queries, piece.prefix, side, True), *merged)


def _rows_around(query: Tensor, chunk: Chunk, before: int, rows: int) -> Tensor:
    """So many rows, with the chunk's `before` rows in. The others may hold anything.

    A copy keeps the strides, which are part of a plan.
    """
    if 0 <= chunk.row - before <= len(query) - rows:
        return query.narrow(0, chunk.row - before, rows)
    padded = query.new_empty_strided((rows, *query.shape[1:]), query.stride())
    padded.narrow(0, before, chunk.tokens).copy_(query.narrow(0, chunk.row, chunk.tokens))
    return padded


def _pieces(chunk: Chunk) -> Iterator[Chunk]:
    most = MOST_GRANULES * GRANULE
    for done in range(0, chunk.tokens, most):
        tokens = min(chunk.tokens - done, most)
        yield Chunk(chunk.sequence, chunk.row + done, chunk.start + done, tokens)


def _spans(prefix: int) -> Iterator[tuple[int, int]]:
    """The first key and the length of each span of a prefix."""
    first = 0
    for keys in (granules * GRANULE for granules in _SPANS):
        while first + keys <= prefix:
            yield first, keys
            first += keys


def _whole(tokens: int) -> int:
    return -(-tokens // GRANULE) * GRANULE


def _work(chunk: Chunk) -> int:
    """Twice the number of its scores, so that a whole prompt's is the square of its length."""
    return chunk.tokens * (2 * chunk.start + chunk.tokens)


def _padded_work(piece: Chunk) -> int:
    side = _whole(piece.start + piece.tokens - piece.prefix)
    return 2 * _whole(piece.tokens) * piece.prefix + side**2


@cache
def _has_cudnn(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Torch knows which heads its cuDNN takes, and whether the program has turned it off."""
    nvidia = device.type == "cuda" and torch.version.cuda
    if not nvidia or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    query, keys = (
        torch.empty(1, n, GRANULE, head_size, dtype=dtype, device=device) for n in (2, 1)
    )
    call = torch.backends.cuda.SDPAParams(query, keys, keys, None, 0.0, True, True)
    return torch.backends.cuda.can_use_cudnn_attention(call)
