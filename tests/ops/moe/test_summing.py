"""Adding up the outputs of experts that have run apart."""

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops.harness import CPU_BACKENDS, GPU_BACKENDS, assert_close, compare, moved

COUNT, TOP_K, TOKENS = 7, 3, 9


def mixture(width, dtype=torch.float32):
    shapes = (2 * 32, width), (width, 32)
    pairs = [tuple((torch.randn(s) / s[1] ** 0.5).to(dtype) for s in shapes) for _ in range(COUNT)]
    x, shared, gate = (torch.randn(TOKENS, n).to(dtype) for n in (width, width, 1))
    routing = reference.topk_softmax(torch.randn(TOKENS, COUNT), TOP_K)
    return pairs, x, routing, {"shared": shared, "shared_gate": gate}


def pack(pairs, device="cpu"):
    matrices = (lambda e, i=i: pairs[e][i].to(device) for i in range(2))
    return ops.pack_experts(len(pairs), *matrices)


@pytest.mark.parametrize("width", [1, 37, 1032])
def test_sum_experts(backend, width):
    dtype = torch.bfloat16 if backend in GPU_BACKENDS else torch.float32
    products = torch.randn(TOP_K, 2, width).to(dtype).transpose(0, 1)
    compare(backend, "sum_experts", products)
    ids = torch.tensor([[3, -1, 0], [4, -2, 9]], dtype=torch.int32)
    products[(ids < 0) | (ids >= 4)] = torch.nan
    shared = {"shared": torch.randn(2, width).to(dtype), "shared_gate": torch.randn(2, 1).to(dtype)}
    compare(backend, "sum_experts", products, torch.rand(2, TOP_K), ids, 4, **shared)


@pytest.mark.parametrize("cpu", CPU_BACKENDS, ids=str)
def test_a_cpu_adds_the_very_bits_of_the_fused_op(cpu):
    pairs, x, (weights, ids), shared = mixture(53)
    with cpu.selected():
        packed, rows, ones = pack(pairs), x.repeat_interleave(TOP_K, 0), torch.ones(ids.numel(), 1)
        products = ops.fused_moe(rows, packed, ones, ids.view(-1, 1)).unflatten(0, ids.shape)
        found = ops.sum_experts(products, weights, ids, COUNT, **shared)
        assert torch.equal(found, ops.fused_moe(x, packed, weights, ids, **shared))


@pytest.mark.parametrize("gpu", GPU_BACKENDS[:1], ids=str)
def test_a_gpu_leaves_out_the_experts_of_other_ranks(gpu):
    pairs, x, (weights, ids), shared = mixture(64, torch.bfloat16)
    arguments, clamp = (weights, ids - 2), ops.ClampedSwiGLU(1.0, 1.7, 1.0)
    assert ((ids < 2) | (ids > 3)).all(1).any()  # A token that has none of these.
    with gpu.selected():
        given = moved((x, pack(pairs[2:4], gpu.device), *arguments), gpu.device)
        found = ops.fused_moe(*given, clamp, total_experts=COUNT, **moved(shared, gpu.device))
        first = ops.fused_moe(
            given[0][:1], given[1], *(each[:1] for each in given[2:]), clamp, total_experts=COUNT
        )
        rest = ops.fused_moe(*given, clamp, total_experts=COUNT)
    assert_close(found, reference.fused_moe(x, pairs[2:4], *arguments, clamp, **shared))
    assert torch.equal(first, rest[:1])
