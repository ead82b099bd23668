"""Routing, and mixtures of experts."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.gemm.hopper import has_hopper_kernel
from tools.gpu.bench import Bench
from tools.gpu.workloads.products import block_weight, grouped
from tools.gpu.workloads.workload import FP8, Goal, Workload


def softplus_routing(bench: Bench) -> Workload:
    """With no bias, so that no rounding changes a choice."""
    logits = bench.random(bench.size(8192, 5), 256)
    return Workload(
        lambda: ops.topk_softplus(logits, 6).weights,
        lambda: [reference.topk_softplus(logits, 6).weights],
        logits.nbytes,
    )


MXFP4_BITS = 4.25


def experts(tokens: int, bench: Bench, bits: float = 16, gpt_oss: bool = False) -> Workload:
    sizes = (32, 4, 2880, 2880) if gpt_oss else (128, 8, 2048, 768)
    count, top_k, width, inner = bench.size(sizes, (4, 2, 128, 128))
    tokens = bench.size(tokens, min(tokens, 17))
    shapes = (2 * inner, width), (width, inner)
    if bits == 16:
        gate_up, down = (bench.random(count, n, k) / k**0.5 for n, k in shapes)
    elif bits == MXFP4_BITS:
        gate_up, down = (
            [block_weight(bench, n, k, "MXFP4") for _ in range(count)] for n, k in shapes
        )
    else:
        gate_up, down = ([grouped(bench, n, k, int(bits)) for _ in range(count)] for n, k in shapes)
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
