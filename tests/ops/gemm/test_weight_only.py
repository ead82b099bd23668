"""Quantised weights with 16-bit inputs, on a GPU."""

from dataclasses import replace

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.gemm.weight_only import WeightOnlyLinear
from tests import emulator
from tests.ops import weights
from tests.ops.harness import assert_close, moved, strided

KINDS = weights.KINDS | {
    "w4-g96": lambda n, k: weights.grouped(n, k, 4, 96),
    "w4-2:4": lambda n, k: weights.pruned(weights.grouped(n, k, 4, 128)),
    "w8-2:4-zeros": lambda n, k: weights.pruned(weights.grouped(n, k, 8, 64, zeros=True)),
}
HALVES = [torch.bfloat16, torch.float16]


def multiply(gpu, x, weight, bias=None, activation="identity", gated=False):
    packed = WeightOnlyLinear.pack(weight.to(gpu.device), bias, gated)
    out = gpu.call(ops.linear, moved(x, gpu.device), packed, activation)
    assert not packed.tickets.any()
    return out.cpu()


def check(gpu, x, weight, bias=None, activation="identity", gated=False):
    expected = reference.linear(x, weight, bias, activation, gated=gated)
    assert_close(multiply(gpu, x, weight, bias, activation, gated), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "tokens"), [(torch.bfloat16, 3), (torch.float16, 19), (torch.bfloat16, 35)]
)
def test_every_kind_of_weight(gpu, kind, dtype, tokens):
    check(gpu, strided(tokens, 328, dtype=dtype), KINDS[kind](37, 328), torch.randn(37))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["w4-g32", "w8-g64-zeros", "int8", "fp8", "w4-2:4"])
def test_every_code_is_widened_exactly(gpu, kind, dtype):
    weight = KINDS[kind](32, 32)
    if kind in ("int8", "fp8", "w8-g64-zeros"):
        codes = torch.arange(1024).byte().view(32, 32)
        codes = codes.masked_fill(codes & 127 == 127, 0) if kind == "fp8" else codes  # NaN.
        weight = replace(weight, values=codes.view(weight.values.dtype))
    weight = replace(weight, scales=torch.full_like(weight.scales, 0.5))
    out = multiply(gpu, torch.eye(32, dtype=dtype), weight)
    assert torch.equal(out.T.float(), weight.dequantize())


@pytest.mark.parametrize(("tokens", "n", "k"), [(1, 150, 1608), (70, 270, 128), (0, 16, 64)])
def test_several_tiles_and_parts(gpu, tokens, n, k):
    check(gpu, torch.randn(tokens, k).half(), weights.grouped(n, k, 4, 128))


@pytest.mark.parametrize("kind", ["w4-g32", "fp8-blocks", "w8-2:4-zeros"])
@pytest.mark.parametrize(("dtype", "k", "pad"), [(torch.float32, 136, 8), (torch.float16, 36, 3)])
def test_inputs_that_tensor_cores_cannot_take(gpu, kind, dtype, k, pad):
    check(gpu, strided(5, k, dtype=dtype, pad=pad), KINDS[kind](20, k))


@pytest.mark.parametrize("tokens", [2, 33])
@pytest.mark.parametrize(("activation", "gated"), [("silu", True), ("gelu", False)])
def test_fused_activation(gpu, tokens, activation, gated):
    x = (torch.randn(tokens, 64) / 2).half()
    check(gpu, x, weights.grouped(2 * 23, 64), torch.randn(46) / 2, activation, gated)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gated", [False, True])
def test_many_tokens_go_through_an_unpacked_weight(gpu, kind, gated):
    x = (torch.randn(513, 136) / 4).half()
    check(gpu, x, KINDS[kind](150, 136), torch.randn(150) / 4, "silu", gated)


def test_scales_too_small_for_float16(gpu):
    weight = weights.fp8(16, 256, 128)
    weight = replace(weight, scales=weight.scales * 1e-5)
    check(gpu, (torch.randn(2, 256) * 1e4).half(), weight)


def test_pack_linear_keeps_weights_narrow(gpu):
    packed = ops.pack_linear(weights.grouped(64, 256).to(gpu.device))
    assert packed.weight.slabs.nbytes == 64 * 256 // 2
    packed = ops.pack_linear(KINDS["w4-2:4"](64, 256).to(gpu.device))
    assert packed.weight.slabs.nbytes == 64 * 256 * 3 // 8


def test_refusals(gpu):
    with pytest.raises(ValueError, match="more than two non-zero values"):
        ops.pack_linear(replace(weights.grouped(16, 64), sparse=True).to(gpu.device))
    packed = ops.pack_linear(weights.grouped(16, 64).to(gpu.device))
    x = torch.randn(1, 256, device=gpu.device).half()
    with pytest.raises(ValueError, match=r"slabs must have shape \[4, 1, 128\]"):
        ops.linear(x, replace(packed, in_features=256))


def test_the_inputs_are_read_without_bank_conflicts():
    with emulator.SM_89.selected() as gpu:
        before = emulator.library().bank_conflicts()
        multiply(gpu, torch.randn(9, 128).half(), weights.grouped(16, 128))
        assert emulator.library().bank_conflicts() == before
