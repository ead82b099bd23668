"""Attention of every kind, and what writes its cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from octavo import ops
from octavo.ops import prefill, reference
from octavo.ops.attention import split_tickets
from tools.gpu.bench import Bench
from tools.gpu.workloads.workload import Goal, Workload


def attention(
    sequences: int,
    queries: int,
    length: int,
    bench: Bench,
    kv_heads: int = 8,
    stored: torch.dtype = torch.bfloat16,
    goal: Goal | None = None,
    heads: int = 32,
    size: int = 128,
    sinks: bool = False,
    span: int = 0,
) -> Workload:
    """Attention over shuffled pages. torch's is over contiguous keys, with no sinks or spans."""
    page = 16
    if bench.rehearsal:
        heads, kv_heads, sequences = heads // kv_heads, 1, min(sequences, 2)
        queries, length = min(queries, 32), 32 if queries == length else 528
    pages = sequences * length // page
    both = bench.random(2, kv_heads, pages, page, size).to(stored)
    cache = ops.KVCache(*both.transpose(1, 2))
    table = bench.ints(torch.randperm(pages).view(sequences, -1))
    starts, lengths = bench.ints(torch.arange(sequences + 1) * queries), [length] * sequences
    # Sharp enough that a few keys decide each result, so that none can be lost unnoticed.
    query = 3 * bench.random(sequences * queries, heads, size)
    arguments = query, cache, table, starts, bench.ints(lengths)
    options = {"scale": size**-0.5, "max_queries": queries, "tickets": split_tickets(bench.device)}
    if sinks:
        options["sinks"] = bench.random(heads, dtype=torch.float32) + 8
    if span:
        ends = torch.arange(length - queries, length) // span * span + span - 1
        options["last_keys"] = bench.ints(ends.repeat(sequences))

    dense = [bench.random(sequences, heads, queries, size)]
    dense += bench.random(2, sequences, kv_heads, length, size)
    mask = {"is_causal": queries > 1}
    if 1 < queries < length:
        mask = {"attn_mask": causal_lower_right(queries, length)}
    return Workload(
        partial(ops.attention, *arguments, **options),
        lambda: [reference.attention(*arguments, **options)],
        both.nbytes + 2 * query.nbytes,
        4 * query.numel() * (length - queries / 2),
        partial(F.scaled_dot_product_attention, *dense, **mask, enable_gqa=True),
        goal,
    )


def long_chunk(
    queries: int, length: int, bench: Bench, goal: Goal | None = None
) -> Workload | None:
    """`attention` of one sequence by cuDNN, with the copies and the merges around it."""
    if not prefill.is_available(bench.device, torch.bfloat16, 128):
        return None
    workload = attention(1, queries, length, bench, goal=goal)
    call = workload.run
    assert isinstance(call, partial)
    tokens, length = len(call.args[0]), int(call.args[-1])
    chunks = [prefill.Chunk(0, 0, length - tokens, tokens)]
    return replace(workload, run=partial(prefill.attend, chunks, *call.args, **call.keywords))


def _paged_rows(sequences: int, queries: int, length: int, width: int, bench: Bench) -> Any:
    """A cache of rows in shuffled pages, and the layout of its sequences."""
    pages = sequences * length // 16
    table = bench.ints(torch.randperm(pages).view(sequences, -1))
    starts, lengths = torch.arange(sequences + 1) * queries, [length] * sequences
    source = ops.RowSource(bench.random(pages, 1, 16, width), table)
    return source, (bench.ints(starts), bench.ints(lengths))


def _first_tokens(layout: tuple[Tensor, Tensor], queries: int) -> tuple[int, Tensor, Tensor]:
    """The count and the layout of a step's first few tokens: all that a reference has time for."""
    starts, lengths = layout
    tokens = min(16, int(starts[-1]))
    return tokens, starts.clamp(max=tokens), lengths - max(queries - tokens, 0)


def latent_attention(
    sequences: int, queries: int, length: int, bench: Bench, heads: int = 128, top_k: int = 0
) -> Workload:
    """DeepSeek-V3's attention in its absorbed form, or with `top_k` V3.2's over selected tokens."""
    if bench.rehearsal:
        heads, sequences, queries = heads // 8, 1, min(queries, 2)
        length, top_k = 48, min(top_k, 20)
    source, layout = _paged_rows(sequences, queries, length, 576, bench)
    query = 3 * bench.random(sequences * queries, heads, 576)
    if top_k:  # One token of each run of so many.
        run = (length - queries + 1) // top_k
        indices = torch.randint(run, (len(query), top_k)) + run * torch.arange(top_k)
        selection = ops.Selection(bench.ints(indices), bench.ints([top_k] * len(query)))
        source = replace(source, selection=selection)
    options = {"scale": 576**-0.5, "value_size": 512, "max_queries": queries}
    tokens, *first = _first_tokens(layout, queries)
    return Workload(
        partial(ops.attend_rows, query, [source], *layout, **options),
        lambda: [reference.attend_rows(query[:tokens], [source], *first, **options)],
        min(source.keys.nbytes, len(query) * (top_k or length) * 1152) + 2 * query.nbytes,
        2 * len(query) * heads * (576 + 512) * (top_k or length - queries / 2),
    )


def rotate_rows(bench: Bench) -> Workload:
    """The norm and rotary of DeepSeek-V3's rows."""
    x = bench.random(bench.size(32768, 2), 1, 576)
    options = {"norm_size": 512, "weight": bench.random(512).float(), "rotary_start": 512}
    options |= {"positions": bench.ints(range(len(x))), "cos_sin": bench.random(len(x), 64).float()}

    def rotated(op: Callable[..., None]) -> list[Tensor]:
        op(x, out := torch.empty_like(x), interleaved=True, **options)
        return [out]

    run, expected = (partial(rotated, source.rotate_rows) for source in (ops, reference))
    return Workload(run, expected, 2 * x.nbytes + len(x) * 64 * 4)


def compressed_attention(sequences: int, queries: int, length: int, bench: Bench) -> Workload:
    """DeepSeek-V4-Flash's attention to a window of 128, and to 512 entries of 4 tokens each."""
    heads, top_k, window = bench.size((64, 512, 128), (16, 8, 20))
    if bench.rehearsal:
        sequences, queries, length = 1, min(queries, 2), 64
    rows, layout = _paged_rows(sequences, queries, length, 512, bench)
    query, run = 3 * bench.random(sequences * queries, heads, 512), (length - queries) // 4 // top_k
    indices = torch.randint(run, (len(query), top_k)) + run * torch.arange(top_k)
    selection = ops.Selection(bench.ints(indices), bench.ints([top_k] * len(query)))
    entries = replace(rows, keys=rows.keys[:, :, :4], ratio=4, selection=selection)
    sources = [replace(rows, window=window), entries]
    options = {"scale": 512**-0.5, "sinks": bench.random(heads).float(), "max_queries": queries}
    tokens, *first = _first_tokens(layout, queries)
    return Workload(
        partial(ops.attend_rows, query, sources, *layout, **options),
        lambda: [reference.attend_rows(query[:tokens], sources, *first, **options)],
        min(entries.keys.nbytes, len(query) * (top_k + window) * 1024) + 2 * query.nbytes,
        4 * query.numel() * (top_k + window),
    )


def pooling(ratio: int, bench: Bench) -> Workload:
    """A compressor of DeepSeek-V4 on a prompt. Groups of 4 overlap, and those of 128 do not."""
    tokens, width = bench.size((8192, 512), (128, 16))
    channels, pages = width * (2 if ratio == 4 else 1), tokens // 128
    inputs = bench.random(tokens, 2 * channels)
    pending = bench.random(pages, 1, 128, 2 * channels)
    entries, at = bench.random(pages, 1, 128 // ratio, width), bench.ints(torch.arange(tokens))
    layout = at, at, at, at[None, :pages], bench.ints([0, tokens])
    options = {"overlap": ratio == 4, "interleaved": True, "trailing": True}
    shapes = {"position_bias": (ratio, channels), "norm_weight": (width,), "cos_sin": (tokens, 16)}
    options |= {name: bench.random(*shape).float() for name, shape in shapes.items()}

    def call(library: Any, entries: Tensor) -> Tensor:
        library.pool_groups(*inputs.chunk(2, 1), pending, entries, *layout, **options)
        return entries

    return Workload(
        partial(call, ops, entries),
        lambda: [call(reference, entries.clone())],
        2 * inputs.nbytes + entries.nbytes,
    )


def indexer(sequences: int, queries: int, length: int, bench: Bench) -> Workload:
    """DeepSeek-V3.2's indexer, in whole numbers, so that no rounding changes a choice."""
    if bench.rehearsal:
        sequences, queries, length = 1, min(queries, 2), 96
    source, layout = _paged_rows(sequences, queries, length, 128, bench)
    source.keys.round_()
    query, weights = (bench.random(sequences * queries, 64, *n).round() for n in ([128], []))
    top_k, (tokens, *first) = bench.size(2048, 20), _first_tokens(layout, queries)
    right = partial(reference.select_entries, query[:tokens], weights, source, *first, top_k=top_k)
    return Workload(
        lambda: ops.select_entries(query, weights, source, *layout, top_k=top_k).indices,
        lambda: [right().indices],
        source.keys.nbytes + query.nbytes,
        2 * query.numel() * (length - queries / 2),
        tolerance=0,
    )
