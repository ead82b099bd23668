"""Kernel calls for tests and the speed table, at the sizes of Llama-3.1-8B and Qwen3-30B-A3B
unless they name another model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from octavo import ops
from octavo.ops import prefill, reference
from octavo.ops.attention import split_tickets
from octavo.ops.checks.compare import tensors_of
from octavo.ops.gemm.hopper import has_hopper_kernel
from octavo.ops.runtime.invariance import batch_invariant
from tools.gpu.bench import Bench

FP8 = torch.float8_e4m3fn
REPLAYS = 200

Goal = tuple[float, Literal["ceiling", "torch", "TFLOP/s"]]
"""On an H100: a share of the ceiling's speed or of torch's, or a rate."""


@dataclass(frozen=True)
class Workload:
    """A call with its inputs, the right answer, and the least that it must move and compute."""

    run: Callable[[], Any]
    expected: Callable[[], list[Tensor]]
    """The first rows of each result, or all of them."""
    bytes: float
    operations: float = 0
    torch: Callable[[], object] | None = None
    goal: Goal | None = None
    peak: int = 1
    """The GPU's rate for these operations, over its rate in bfloat16."""
    copies: int = 1
    """How many times one call does the work that the table names."""
    tolerance: float = 2**-6
    """Of a row's error against its length: two units in bfloat16's last place."""


def fault(workload: Workload, bench: Bench) -> str | None:
    """What is wrong with a workload's values, or with their bits when its graph is replayed."""
    replay = bench.graph(workload.run)
    first = replay()
    for found, right in zip(_values(first), workload.expected(), strict=True):
        found, right = (x.reshape(-1, x.shape[-1]).double() for x in (found[: len(right)], right))
        error = ((found - right).norm(dim=1) / right.norm(dim=1).clamp(min=1e-30)).max()
        if not error <= workload.tolerance:
            return f"a row is off by {error:.2g} of its length"
    bits = [tensor.float().clone() for tensor in tensors_of(first)]
    for count in range(bench.size(REPLAYS, 1)):
        for tensor in tensors_of(first):  # So that a graph which lacks a kernel cannot pass.
            tensor.zero_()
        if not all(map(torch.equal, (x.float() for x in tensors_of(replay())), bits)):
            return f"replay {count + 1} gave other bits"
    return None


def invariant(prepare: Callable[[Bench], Workload], bench: Bench) -> Workload:
    """A workload under `batch_invariant`."""
    workload = prepare(bench)
    return replace(workload, run=batch_invariant()(workload.run), goal=None)


def _values(result: Any) -> list[Tensor]:
    if isinstance(result, ops.QuantizedRows):
        return [result.values.float() * result.scales]
    return result if isinstance(result, list) else [result]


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


def absorption(tokens: int, bench: Bench) -> Workload:
    """DeepSeek-V3's queries on their way to the latent space, as batch invariance takes them."""
    tokens, heads, latent = bench.size((tokens, 128, 512), (min(tokens, 9), 2, 32))
    x, matrices = bench.random(tokens, heads, 128), list(bench.random(heads, latent, 128))
    packed = ops.pack_grouped(matrices)

    def run() -> Tensor:
        with batch_invariant():
            return ops.grouped_linear(x, packed)

    return Workload(
        run,
        lambda: [reference.grouped_linear(x[:16], matrices)],
        packed.weight.nbytes + x.nbytes * (1 + latent / 128),
        2 * tokens * packed.weight.numel(),
        partial(torch.bmm, x.transpose(0, 1), packed.weight.mT),
    )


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


def softplus_routing(bench: Bench) -> Workload:
    """With no bias, so that no rounding changes a choice."""
    logits = bench.random(bench.size(8192, 5), 256)
    return Workload(
        lambda: ops.topk_softplus(logits, 6).weights,
        lambda: [reference.topk_softplus(logits, 6).weights],
        logits.nbytes,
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


def rowwise(op: str, into: ops.InputFormat | None, bench: Bench) -> Workload:
    x, weight = bench.random(bench.size(32768, 2), 4096), bench.random(4096)
    gate, up = x.chunk(2, dim=1)
    if op == "norm":
        options, written = {"weight": weight, "eps": 1e-5}, x.numel()
        fused, theirs = ops.norm_and_quantize, partial(F.rms_norm, x, [4096], weight)
    else:
        options, written = {"activation": "silu", "gated": True}, x.numel() // 2
        fused, theirs = ops.quantize, lambda: F.silu(gate) * up

    def expected() -> list[Tensor]:
        return [getattr(reference, op)(x, **options)]

    if into:  # FP8 keeps three bits after the first.
        run = partial(fused, x, into=into, **options)
        return Workload(run, expected, x.nbytes + written, tolerance=2**-4)
    return Workload(
        partial(getattr(ops, op), x, **options), expected, x.nbytes + 2 * written, 0, theirs
    )


def sampling(temperature: float, bench: Bench) -> Workload:
    logits = 3 * bench.random(*bench.size((256, 128256), (2, 500)), dtype=torch.float32)
    ones = torch.ones(len(logits), device=bench.device)
    none, seeds = bench.ints(0 * ones), ones.cumsum(0).long()
    arguments = logits, temperature * ones, 0 * ones, none, 0.9 * ones, seeds, none
    return Workload(
        lambda: ops.sample(*arguments)[:, None],
        lambda: [reference.sample(*(each[:16] for each in arguments))[:, None]],
        logits.nbytes,
        torch=lambda: (
            logits.softmax(-1).sort().values.cumsum(-1) if temperature else logits.argmax(-1)
        ),
        tolerance=0,
    )


def _projections(bench: Bench) -> list[tuple[int, int]]:
    """The outputs and inputs of a block's four products."""
    return bench.size([(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)], [(128, 256)])


def _block(
    bench: Bench, tokens: int, weight_bytes: float, calls: list[Any], **rest: Any
) -> Workload:
    """A block's products. Each of `calls` is ours, torch's and the reference, as partials.

    Four copies of the weights take turns, so that even 4-bit ones come from memory and not L2.
    """
    copies = bench.size(4, 1)
    ours, theirs, right = zip(*calls, strict=True)
    ours, theirs = (
        [copy.deepcopy(f) for _ in range(copies) for f in side] for side in (ours, theirs)
    )
    weights = copies * sum(n * k for n, k in _projections(bench))
    return Workload(
        lambda: [call() for call in ours],
        lambda: [call() for call in right] * copies,
        weights * weight_bytes,
        2 * tokens * weights,
        (lambda: [call() for call in theirs]) if all(theirs) else None,
        copies=copies,
        **rest,
    )


def w8a8(dtype: torch.dtype, tokens: int, bench: Bench, blocks: bool = False) -> Workload | None:
    if not ops.has_scaled_mm(bench.device, dtype, block_scales=blocks):
        return None

    def scales(*shape: int) -> Tensor:
        return torch.rand(shape, device=bench.device) / 64 + 1 / 64

    def exactly(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
        for axis in 0, 1:
            of_a = of_a.repeat_interleave(a.shape[axis] // of_a.shape[axis], axis)
            of_b = of_b.repeat_interleave(b.shape[axis] // of_b.shape[axis], axis)
        return ((a.double() * of_a) @ (b.double() * of_b)).float()

    tokens, calls = bench.size(tokens, 3), []
    for n, k in _projections(bench):
        a, b = ((4 * bench.random(rows, k)).to(dtype) for rows in (tokens, n))
        shapes = [(tokens, k // 128), (k // 128, n // 128)] if blocks else [(tokens, 1), (1, n)]
        operands = a, b.T, scales(*shapes[0]), scales(*shapes[1])
        theirs = None
        if dtype == torch.int8 and not bench.rehearsal:
            theirs = partial(torch._int_mm, a, b.T)
        elif not (blocks or bench.rehearsal):  # With the fast accumulation that ours has.
            theirs = partial(
                torch._scaled_mm, *operands, out_dtype=torch.bfloat16, use_fast_accum=True
            )
        ours = partial(ops.cutlass_scaled_mm, *operands, torch.bfloat16)
        calls.append((ours, theirs, partial(exactly, *operands)))
    return _block(
        bench, tokens, 1, calls, peak=2, goal=(1 if dtype == torch.int8 else 0.95, "torch")
    )


def _grouped(bench: Bench, n: int, k: int, bits: int, sparse: bool = False) -> ops.GroupedWeight:
    values = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=bench.device)
    if sparse:
        values[:, ::2] = 2 ** (bits - 1)
    scales = bench.random(n, k // 128).float() * 2 ** (2 - bits) / k**0.5
    return ops.GroupedWeight(values, scales, 128, bits, sparse=sparse)


def weight_only(bits: int, tokens: int, bench: Bench, sparse: bool = False) -> Workload:
    """A block's products with quantised weights. torch's figure is for bfloat16 weights."""
    calls, goal = [], (3, "torch") if bits == 4 and tokens <= 16 else None
    for n, k in _projections(bench):
        x, weight = bench.random(tokens, k), _grouped(bench, n, k, bits, sparse)
        ours, theirs = partial(ops.linear, x, ops.pack_linear(weight)), bench.random(n, k)
        calls.append((ours, partial(F.linear, x, theirs), partial(reference.linear, x, weight)))
    return _block(bench, tokens, ((bits / 2 + 1 if sparse else bits) + 1 / 4) / 8, calls, goal=goal)


def dense(tokens: int, bench: Bench) -> Workload:
    """A block's products with bfloat16 weights."""
    calls, tokens = [], bench.size(tokens, min(tokens, 3))
    for n, k in _projections(bench):
        x, weight = bench.random(tokens, k), bench.random(n, k)
        ours = partial(ops.linear, x, ops.pack_linear(weight))
        calls.append((ours, partial(F.linear, x, weight), partial(reference.linear, x, weight)))
    return _block(bench, tokens, 2, calls)


def blocks(type: str, tokens: int, bench: Bench) -> Workload:
    """`weight_only`, for one of GGUF's types."""
    calls, (weights, size) = [], ops.BLOCK_TYPES[type]
    for n, k in _projections(bench):
        x, weight = bench.random(tokens, k), _blocks(bench, n, k, type)
        ours, theirs = partial(ops.linear, x, ops.pack_linear(weight)), bench.random(n, k)
        calls.append((ours, partial(F.linear, x, theirs), partial(reference.linear, x, weight)))
    return _block(bench, tokens, size / weights, calls)


def _blocks(bench: Bench, n: int, k: int, type: str) -> ops.BlockWeight:
    return ops.BlockWeight.random(type, n, k, k**-0.5).to(bench.device)


def adapters(tokens: int, bench: Bench) -> Workload:
    """Eight adapters of rank 16 with their base layers. torch's figure is for the base alone."""
    tokens, slots, rank = bench.size(tokens, min(tokens, 9)), 8, 16
    starts = torch.arange(slots + 1) * tokens // slots
    segments = ops.Segments(bench.ints(torch.randperm(tokens)), bench.ints(starts))

    def ours(x: Tensor, weight: Tensor, bank: ops.AdapterBank) -> Tensor:
        out = F.linear(x, weight)
        ops.lora_expand(out, ops.lora_shrink(x, bank, segments), bank, segments)
        return out

    def exactly(x: Tensor, weight: Tensor, written: list[Any], parts: list[int]) -> Tensor:
        out, host = reference.linear(x, weight).cpu(), ops.Segments(*(t.cpu() for t in segments))
        reference.lora_expand(
            out, reference.lora_shrink(x.cpu(), written, host), written, host, parts
        )
        return out.to(x.device)

    def pair(k: int, width: int) -> tuple[Tensor, Tensor]:
        return (torch.randn(rank, k) / k**0.5).bfloat16(), (torch.randn(width, rank) / 4).bfloat16()

    calls = []
    for n, k in _projections(bench):
        parts = {6144: [4096, 1024, 1024], 28672: [14336, 14336]}.get(n, [n])
        bank = ops.AdapterBank.allocate(slots, rank, k, parts, torch.bfloat16, bench.device)
        written = [[pair(k, width) for width in parts] for _ in range(slots)]
        for slot, pairs in enumerate(written):
            bank.write(slot, pairs)
        base = bench.random(tokens, k), bench.random(n, k) / k**0.5
        right = partial(exactly, *base, written, parts)
        calls.append((partial(ours, *base, bank), partial(F.linear, *base), right))
    return _block(bench, tokens, 2, calls, goal=(0.8, "torch"))


_MXFP4_BITS = 4.25


def experts(tokens: int, bench: Bench, bits: float = 16, gpt_oss: bool = False) -> Workload:
    sizes = (32, 4, 2880, 2880) if gpt_oss else (128, 8, 2048, 768)
    count, top_k, width, inner = bench.size(sizes, (4, 2, 128, 128))
    tokens = bench.size(tokens, min(tokens, 17))
    shapes = (2 * inner, width), (width, inner)
    if bits == 16:
        gate_up, down = (bench.random(count, n, k) / k**0.5 for n, k in shapes)
    elif bits == _MXFP4_BITS:
        gate_up, down = ([_blocks(bench, n, k, "MXFP4") for _ in range(count)] for n, k in shapes)
    else:
        gate_up, down = (
            [_grouped(bench, n, k, int(bits)) for _ in range(count)] for n, k in shapes
        )
    biases = tuple(bench.random(count, n) for n, _ in shapes) if gpt_oss else None
    activation = ops.ClampedSwiGLU(2.0, 1.702, 1.0) if gpt_oss else "silu"
    packed = ops.pack_experts(count, gate_up.__getitem__, down.__getitem__, biases=biases)
    pairs = list(zip(gate_up, down, strict=True))
    x, routing = bench.random(tokens, width), ops.topk_softmax(bench.random(tokens, count), top_k)
    on_hopper = bench.rehearsal or (
        torch.version.cuda and torch.cuda.get_device_capability()[0] == 9
    )
    return Workload(
        partial(ops.fused_moe, x, packed, *routing, activation),
        lambda: [reference.fused_moe(x, pairs, *routing, activation, biases=biases)],
        len(routing.ids.unique()) * 3 * width * inner * bits / 8,
        2 * routing.ids.numel() * 3 * width * inner,
        partial(_grouped_mm_moe, x, gate_up, down, *routing) if on_hopper and bits == 16 else None,
        (0.8, "ceiling") if tokens <= 16 else (1, "torch"),
    )


def expert_sum(tokens: int, bench: Bench) -> Workload:
    """What eight ranks' experts have made of one rank's tokens, at DeepSeek-V3's width."""
    tokens, width = bench.size((tokens, 7168), (3, 128))
    products, shared = bench.random(8, tokens, width).transpose(0, 1), bench.random(tokens, width)
    return Workload(
        partial(ops.sum_experts, products, shared=shared),
        lambda: [reference.sum_experts(products, shared=shared)],
        products.nbytes + 2 * shared.nbytes,
        torch=lambda: products.sum(1) + shared,
    )


def fp8_experts(tokens: int, bench: Bench, goal: Goal) -> Workload | None:
    """An eighth of DeepSeek-V3's experts, with FP8 inputs. All of a token's are among them."""
    if not has_hopper_kernel("grouped_experts", bench.device):
        return None
    count, top_k, width, inner = bench.size((32, 8, 7168, 2048), (4, 2, 256, 256))

    def matrix(n: int, k: int) -> ops.Fp8Weight:
        scales = (torch.rand(n // 128, k // 128, device=bench.device) + 0.5) / k**0.5
        return ops.Fp8Weight(bench.random(n, k).to(FP8), scales.repeat_interleave(128, 0), 128)

    pairs = [(matrix(2 * inner, width), matrix(width, inner)) for _ in range(count)]
    packed = ops.pack_experts(count, lambda e: pairs[e][0], lambda e: pairs[e][1])
    x = bench.random(bench.size(tokens, 5), width)
    routing = ops.topk_softmax(bench.random(len(x), count), top_k)
    return Workload(
        partial(ops.fused_moe, x, packed, *routing),
        lambda: [reference.fused_moe(x, pairs, *routing)],
        len(routing.ids.unique()) * 3 * width * inner,
        2 * routing.ids.numel() * 3 * width * inner,
        goal=goal,
        peak=2,
        tolerance=0.08,  # Each layer's inputs keep three bits after the first.
    )


def _grouped_mm_moe(
    x: Tensor, gate_up: Tensor, down: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """The same mixture from torch's own ops, with no host sync."""
    chosen, order = ids.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, dim=1)
    products = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    products = torch.empty_like(products).index_copy_(0, order, products)
    return (weights.to(x.dtype)[:, None] @ products.unflatten(0, ids.shape))[:, 0]


def _recurrent(
    op: str,
    sequences: int,
    length: int,
    bench: Bench,
    inputs: Callable[[int], list[Tensor | None]],
    shape: tuple[int, ...],
    **options: Any,
) -> Workload:
    """A step of an op whose `inputs(tokens)` come before its states.

    It writes other slots than it reads, so that every replay gives the same result.
    """
    sequences, length = bench.size((sequences, length), (min(sequences, 2), min(length, 20)))
    states = bench.random(2 * sequences, *shape, dtype=torch.float32)
    targets = torch.full((sequences, length), -1)
    targets[:, -1] = torch.arange(sequences, 2 * sequences)
    slots = torch.arange(sequences + 1) * length, torch.arange(sequences), targets.flatten()
    given = inputs(sequences * length)
    arguments = *given, states, *map(bench.ints, slots)
    run = partial(getattr(ops, op), *arguments, **options)
    return Workload(
        run,
        lambda: [getattr(reference, op)(*arguments, **options)],
        states.nbytes + run().nbytes + sum(x.nbytes for x in tensors_of(given)),
    )


def convolution(sequences: int, length: int, bench: Bench, dilation: int = 1) -> Workload:
    """The convolution of a Qwen3.5-9B layer."""
    channels = bench.size(8192, 64)

    def inputs(tokens: int) -> list[Tensor | None]:
        return [bench.random(tokens, channels), bench.random(4, channels).float(), None]

    options = {"activation": "silu", "max_queries": length, "dilation": dilation}
    shape = 3 * dilation, channels
    return _recurrent("causal_conv", sequences, length, bench, inputs, shape, **options)


def ngram_hashes(sequences: int, length: int, bench: Bench) -> Workload:
    """Qwen4's 16 hashes of each token's last three ids."""

    def inputs(tokens: int) -> list[Tensor | None]:
        multipliers = torch.tensor([3**27, 5**19, 7**15], device=bench.device)
        heads = bench.ints([[20_000_003] * 16, [head * 20_000_003 for head in range(16)]])
        return [bench.ints(torch.randint(248_320, (tokens,))), multipliers, *heads]

    return _recurrent("hash_ngrams", sequences, length, bench, inputs, (2,), boundary=248_044)


def ngram_rows(bench: Bench) -> Workload:
    """16 rows for each token, from a sixteenth of Qwen4's table in FP8."""
    rows, tokens = bench.size((20_000_003, 4096), (50, 2))
    table = bench.random(rows, 160).to(FP8)
    ids = bench.ints(torch.randint(rows, (tokens, 16)))

    def gathered(op: Callable[..., None]) -> Tensor:
        out = torch.empty(tokens, 16, 160, dtype=torch.bfloat16, device=bench.device)
        op(out, table, ids, scale=0.5)
        return out

    run = partial(gathered, ops.gather_rows)
    return Workload(run, lambda: [gathered(reference.gather_rows)], 3 * tokens * 16 * 160)


def gated_streams(op: str, bench: Bench) -> Workload:
    """An op on Qwen4's four streams. Those that write them get a copy, which is timed too."""
    streams, other = bench.random(2, bench.size(4096, 2), 4, bench.size(2560, 64))
    weights, branch, gates = bench.random(2, *streams.shape[1:]).float(), other[:, 0], other[..., 0]

    def call(library: Any) -> Tensor:
        if op == "gated_sum":
            return library.gated_sum(streams, other)
        if op == "norm_streams":
            return library.norm_streams(streams.clone(), weights[0], branch, gates, eps=1e-6)
        return library.inject_value(streams.clone(), other, branch, *weights, eps=1e-6)

    passes = {"gated_sum": 2.25, "norm_streams": 5.25, "inject_value": 6.25}[op]
    return Workload(partial(call, ops), lambda: [call(reference)], passes * streams.nbytes)


def query_key_norm(bench: Bench) -> Workload:
    """The norms of MiniMax-M2's queries and keys, on a copy, which is timed too."""
    x, weight = bench.random(bench.size(4096, 2), 56 * 128), bench.random(56 * 128).float()

    def call(library: Any) -> Tensor:
        squares = library.mean_squares(x, 48 * 128)
        library.norm_by_squares(out := x.clone(), squares, weight, 48 * 128, eps=1e-6)
        return out

    return Workload(partial(call, ops), lambda: [call(reference)], 5 * x.nbytes)


def scan(op: str, sequences: int, length: int, bench: Bench) -> Workload:
    """The delta rule of a Qwen3.5-9B layer, or the scan of a Nemotron 3 Nano layer."""
    delta = op == "gated_delta_rule"
    key_heads, heads, size = bench.size((16, 32, 128) if delta else (8, 64, 64), (1, 2, 32))

    def inputs(tokens: int) -> list[Tensor | None]:
        query, key = bench.random(2, tokens, key_heads, 128)
        value, (dt, beta) = bench.random(tokens, heads, size), bench.random(2, tokens, heads)
        a_log, dt_bias, skip = bench.random(3, heads).float()
        if delta:
            return [query, key, value, dt, beta, a_log - 3, dt_bias]
        return [value, key, query, dt, a_log - 3, dt_bias, skip]

    return _recurrent(op, sequences, length, bench, inputs, (heads, 128, size))


def kda(sequences: int, length: int, bench: Bench) -> Workload:
    """The delta rule of a GLM-5.3-Flash layer."""
    heads, size = bench.size((64, 128), (2, 32))

    def inputs(tokens: int) -> list[Tensor | None]:
        decay = bench.random(heads).float() / 4, bench.random(heads, size).float() - 3
        return [*bench.random(4, tokens, heads, size), bench.random(tokens, heads), *decay]

    shape = heads, size, size
    return _recurrent("gated_delta_rule", sequences, length, bench, inputs, shape, lower_bound=-5.0)


def hyper_connection(tokens: int, bench: Bench) -> Workload:
    """A write and a read of GLM-5.3-Flash's streams. Its gates leave them as they are."""
    tokens, width = bench.size((tokens, 4096), (min(tokens, 17), 136))
    streams, branch = bench.random(tokens, 4, width), bench.random(tokens, width)
    gates = torch.eye(5, device=bench.device)[:, 1:].repeat(tokens, 1, 1)
    projection = bench.random(24, 4, width).float() / (4 * width) ** 0.5
    weights = projection, *bench.random(2, 24).float(), bench.random(width).float()
    arguments = streams, *weights, branch, gates
    options = {"eps": 1e-5, "gate_eps": 1e-6, "iterations": 20}
    return Workload(
        lambda: list(ops.read_streams(*arguments, **options)),
        lambda: list(reference.read_streams(*arguments, **options)),
        2 * (streams.nbytes + branch.nbytes) + projection.nbytes,
    )


def clamped_swiglu(bench: Bench) -> Workload:
    x = bench.random(bench.size(32768, 2), 4096)
    run = partial(ops.clamped_swiglu, x, 1.0)
    return Workload(run, lambda: [reference.clamped_swiglu(x, 1.0)], 1.5 * x.nbytes)


def sandwich_norm(bench: Bench) -> Workload:
    rows, weight = bench.random(2, bench.size(32768, 2), 4096), bench.random(4096)
    norm = ops.NormWeights(weight, None, 1e-5)

    def expected() -> list[Tensor]:
        branch = reference.norm(rows[1], weight, eps=1e-5)
        return [reference.norm(branch, weight, eps=1e-5, residual=rows[0].clone())]

    # It changes both its inputs, so their copy is timed with it.
    return Workload(lambda: ops.sandwich_norm(*rows.clone(), norm, norm), expected, 4 * rows.nbytes)


def gate_to_fp8(bench: Bench) -> Workload:
    x, gate = bench.random(2, bench.size(32768, 2), 1, 4096)
    return Workload(
        partial(ops.gate_rows, x, gate, into=ops.InputFormat(FP8)),
        lambda: [reference.apply_gate(x, gate).flatten(1)],
        2.5 * x.nbytes,
        tolerance=2**-4,
    )


def gated_norm(bench: Bench) -> Workload:
    x, gate = bench.random(2, bench.size(32768, 2), 32, 128)
    arguments = x, gate, bench.random(128).float()
    run = partial(ops.gated_norm, *arguments, eps=1e-6)
    return Workload(run, lambda: [reference.gated_norm(*arguments, eps=1e-6)], 3 * x.nbytes)


_STEPS = {"decode, 1": (1, 1), "decode, 128": (128, 1), "prefill, 4k": (1, 4096)}
_RECURRENCES = {
    "convolution": convolution,
    "dilated convolution": partial(convolution, dilation=3),
    "n-gram hashes": ngram_hashes,
    "delta rule": partial(scan, "gated_delta_rule"),
    "KDA": kda,
    "Mamba-2": partial(scan, "mamba2_scan"),
}

WORKLOADS: dict[str, dict[str, Callable[[Bench], Workload | None]]] = {
    "attention": {
        "decode, 64 x 4k": partial(attention, 64, 1, 4096, goal=(0.85, "ceiling")),
        "decode, 64 x 4k, FP8 cache": partial(attention, 64, 1, 4096, stored=FP8),
        "decode, 1 x 32k": partial(attention, 1, 1, 32768),
        "decode, 16 x 32k, 4 KV heads": partial(attention, 16, 1, 32768, kv_heads=4),
        "32 tokens on 32k": partial(attention, 1, 32, 32768),
        "prefill, 1k": partial(attention, 1, 1024, 1024),
        "prefill, 8k": partial(attention, 1, 8192, 8192, goal=(330, "TFLOP/s")),
        "prefill, 8k, cuDNN": partial(long_chunk, 8192, 8192, goal=(550, "TFLOP/s")),
        "8,000 tokens on 30k, cuDNN": partial(long_chunk, 8000, 30000),
        "prefill, 32k": partial(attention, 1, 32768, 32768),
        "prefill, 8k, images of 256": partial(attention, 1, 8192, 8192, span=256),
        "gpt-oss decode, 64 x 4k": partial(attention, 64, 1, 4096, heads=64, size=64, sinks=True),
        "gpt-oss prefill, 8k": partial(attention, 1, 8192, 8192, heads=64, size=64, sinks=True),
        "heads of 512, decode, 64 x 4k": partial(attention, 64, 1, 4096, kv_heads=4, size=512),
        "heads of 512, prefill, 8k": partial(attention, 1, 8192, 8192, kv_heads=4, size=512),
        "latent decode, 64 x 4k": partial(latent_attention, 64, 1, 4096),
        "latent decode, 64 x 4k, 16 heads": partial(latent_attention, 64, 1, 4096, heads=16),
        "latent prefill, 8k, 16 heads": partial(latent_attention, 1, 8192, 8192, heads=16),
        "sparse decode, 64 x 32k": partial(latent_attention, 64, 1, 32768, top_k=2048),
        "sparse prefill, 2k on 32k": partial(latent_attention, 1, 2048, 32768, top_k=2048),
        "compressed decode, 64 x 32k": partial(compressed_attention, 64, 1, 32768),
        "compressed prefill, 2k on 32k": partial(compressed_attention, 1, 2048, 32768),
        **{f"pooling by {ratio}, 8k": partial(pooling, ratio) for ratio in (4, 128)},
        "indexer, 1 x 128k": partial(indexer, 1, 1, 131072),
        "indexer, 64 x 32k": partial(indexer, 64, 1, 32768),
        "indexer, 2k on 128k": partial(indexer, 1, 2048, 131072),
    },
    "products": {
        **{f"FP8, {m} tokens": partial(w8a8, FP8, m) for m in (32, 256, 4096)},
        **{f"FP8 blocks, {m} tokens": partial(w8a8, FP8, m, blocks=True) for m in (32, 4096)},
        **{f"int8, {m} tokens": partial(w8a8, torch.int8, m) for m in (32, 4096)},
        **{f"4-bit weights, {m} tokens": partial(weight_only, 4, m) for m in (1, 16, 64, 1024)},
        "4-bit 2:4 weights, 16 tokens": partial(weight_only, 4, 16, sparse=True),
        **{f"per-head matrices, {m} tokens": partial(absorption, m) for m in (16, 4096)},
        "8-bit weights, 16 tokens": partial(weight_only, 8, 16),
    },
    "blocks": {
        **{f"Q4_K, {m} tokens": partial(blocks, "Q4_K", m) for m in (1, 16, 64, 1024)},
        **{
            f"{name}, 1 token": partial(blocks, name, 1)
            for name in ("Q6_K", "Q8_0", "NVFP4", "IQ2_XS")
        },
        **{
            f"gpt-oss's MXFP4 experts, {m} tokens": partial(
                experts, m, bits=_MXFP4_BITS, gpt_oss=True
            )
            for m in (16, 4096)
        },
    },
    "experts": {
        **{f"128 experts, {m} tokens": partial(experts, m) for m in (1, 16, 512, 4096)},
        "32 FP8 experts, 16 tokens": partial(fp8_experts, 16, goal=(0.8, "ceiling")),
        "32 FP8 experts, 4096 tokens": partial(fp8_experts, 4096, goal=(1100, "TFLOP/s")),
        "the sum of 8 ranks' experts, 512 tokens": partial(expert_sum, 512),
        "routing by softplus, 8k": softplus_routing,
        "128 4-bit experts, 16 tokens": partial(experts, 16, bits=4),
        "gpt-oss's 32 experts, 16 tokens": partial(experts, 16, gpt_oss=True),
    },
    "rowwise": {
        "RMSNorm": partial(rowwise, "norm", None),
        "RMSNorm to FP8": partial(rowwise, "norm", ops.InputFormat(FP8)),
        "gated SiLU": partial(rowwise, "activate", None),
        "gated SiLU to FP8": partial(rowwise, "activate", ops.InputFormat(FP8)),
        "clamped SwiGLU": clamped_swiglu,
        "gated RMSNorm": gated_norm,
        "two norms around an add": sandwich_norm,
        "output gate to FP8": gate_to_fp8,
        **{f"hyper-connection, {m} tokens": partial(hyper_connection, m) for m in (1, 128, 8192)},
        "RMSNorm over all heads": query_key_norm,
        "gated streams, write and norm": partial(gated_streams, "norm_streams"),
        "gated streams, sum": partial(gated_streams, "gated_sum"),
        "gated streams, injection": partial(gated_streams, "inject_value"),
        "rows of n-grams": ngram_rows,
        "latent norm and rotary": rotate_rows,
        "greedy sampling": partial(sampling, 0),
        "top-p sampling": partial(sampling, 1),
    },
    "recurrent": {
        f"{op}, {step}": partial(prepare, *sizes)
        for op, prepare in _RECURRENCES.items()
        for step, sizes in _STEPS.items()
    },
    "adapters": {f"8 adapters, {m} tokens": partial(adapters, m) for m in (1, 64, 4096)},
    "invariance": {
        f"invariant {name}": partial(invariant, prepare)
        for name, prepare in {
            "decode, 64 x 4k": partial(attention, 64, 1, 4096),
            "decode, 1 x 32k": partial(attention, 1, 1, 32768),
            "prefill, 8k": partial(attention, 1, 8192, 8192),
            **{f"bfloat16, {m} tokens": partial(dense, m) for m in (1, 64, 4096)},
            "4-bit weights, 1024 tokens": partial(weight_only, 4, 1024),
        }.items()
    },
}
"""By group and name. Each gives None if the GPU has no such kernel."""
