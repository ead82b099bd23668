"""A block's linear layers, in each format and with adapters."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.runtime.invariance import batch_invariant
from tools.gpu.bench import Bench
from tools.gpu.workloads.workload import Workload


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


def grouped(bench: Bench, n: int, k: int, bits: int, sparse: bool = False) -> ops.GroupedWeight:
    values = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=bench.device)
    if sparse:
        values[:, ::2] = 2 ** (bits - 1)
    scales = bench.random(n, k // 128).float() * 2 ** (2 - bits) / k**0.5
    return ops.GroupedWeight(values, scales, 128, bits, sparse=sparse)


def weight_only(bits: int, tokens: int, bench: Bench, sparse: bool = False) -> Workload:
    """A block's products with quantised weights. torch's figure is for bfloat16 weights."""
    calls, goal = [], (3, "torch") if bits == 4 and tokens <= 16 else None
    for n, k in _projections(bench):
        x, weight = bench.random(tokens, k), grouped(bench, n, k, bits, sparse)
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
        x, weight = bench.random(tokens, k), block_weight(bench, n, k, type)
        ours, theirs = partial(ops.linear, x, ops.pack_linear(weight)), bench.random(n, k)
        calls.append((ours, partial(F.linear, x, theirs), partial(reference.linear, x, weight)))
    return _block(bench, tokens, size / weights, calls)


def block_weight(bench: Bench, n: int, k: int, type: str) -> ops.BlockWeight:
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
