"""Hopper's products: 8-bit ones with K in parts, and 16-bit ones with K whole."""

import pytest
import torch

from octavo import ops
from octavo.ops.gemm import hopper, w8a8
from octavo.ops.runtime import choices, invariance
from tests import emulator
from tests.ops import harness, weights
from tests.ops.gemm.test_w8a8 import FP8, LAYERS, fast_accumulation_bound, restored
from tests.ops.harness import EMULATED, assert_close, moved, strided


@pytest.fixture(params=[emulator.SM_90] if EMULATED else harness.GPU_BACKENDS, ids=str)
def gpu(request):
    with request.param.selected() as selected:
        if not hopper.has_hopper_kernel("split_matmul", torch.device(selected.device)):
            pytest.skip("this GPU has no such kernel")
        yield selected


@pytest.mark.parametrize("kind", ["int8", "int8-static", "fp8", "fp8-blocks"])
@pytest.mark.parametrize(
    ("tokens", "parts", "dtype"),
    [(1, 6, torch.bfloat16), (5, 1, torch.float16), (34, 3, torch.float16)],
)
def test_parts(gpu, kind, tokens, parts, dtype):
    weight = LAYERS[kind](256 if kind == "fp8-blocks" else 144, 768)
    bias = torch.randn(len(weight))
    packed = ops.pack_linear(weight.to(gpu.device), bias)
    rows = ops.quantize((torch.randn(tokens, 768, device=gpu.device) / 2).to(dtype), packed.inputs)
    operands = rows.values, packed.weight.T, rows.scales, packed.scales
    out = gpu.call(w8a8.cutlass_scaled_mm, *operands, dtype, packed.bias, parts).cpu()

    a, b = restored(rows), weight.dequantize().double().T
    allowed = harness.TOLERANCE[dtype] * (1 + (a @ b + bias).abs())
    if packed.inputs.dtype == FP8 and not EMULATED:
        allowed += fast_accumulation_bound(a, b)
    assert ((out - (a @ b + bias)).abs() <= allowed).all()


def test_integer_parts_add_up_exactly(gpu):
    a = torch.full((1, 4096), 127, dtype=torch.int8)
    b = torch.cat([a[:, :2048], -a[:, :2048]], 1).repeat(8, 1)
    b[:, 0] -= 1  # Each half is beyond what float32 holds exactly.
    a, b, one = moved((a, b, torch.ones(1)), gpu.device)
    assert (gpu.call(w8a8.cutlass_scaled_mm, a, b.T, one, one, torch.half, None, 2) == -127).all()


@pytest.mark.parametrize(
    ("tokens", "dtype"), [(0, torch.half), (1, torch.half), (9, torch.bfloat16)]
)
def test_16_bits(gpu, tokens, dtype):
    x, weight = strided(tokens, 72, dtype=dtype), (torch.randn(40, 72) / 8).to(dtype)
    out = gpu.call(hopper.cutlass_matmul, *moved((x, weight), gpu.device))
    assert_close(out, (x.double() @ weight.double().T).to(dtype))


@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 4096), (4096, 14336), (2048, 7168)])
@pytest.mark.parametrize("tokens", [1, 32])
def test_decoding_fills_an_h100_in_one_wave(n, k, tokens):
    with emulator.H100.selected():
        parts = hopper.split_options(tokens, torch.empty(n, k, device="meta"), False)[0]
    assert 96 <= parts * n // 128 <= emulator.H100.processors


def test_what_is_not_split():
    weight = torch.empty(256, 4096, device="meta")
    with emulator.H100.selected():
        assert hopper.split_options(8, weight, False)[0] > 1
        assert hopper.split_options(129, weight, False) == [0]
        assert hopper.split_options(8, weight[:, :-16], False) == [0]
        with invariance.batch_invariant():
            assert hopper.split_options(8, weight, False) == [0]
    with emulator.SM_89.selected():
        assert hopper.split_options(8, weight, False) == [0]


def test_a_timed_winner_replaces_the_rule_unless_batches_must_agree():
    def launches():
        with emulator.watched() as made:
            ops.linear(rows, packed)
        return len(made)  # The stand-ins make none, so this is the sum of the parts.

    with emulator.SM_90.selected():
        packed = ops.pack_linear(weights.fp8(16, 1024))
        rows = ops.quantize(torch.randn(2, 1024).half(), packed.inputs)
        assert launches() == 1
        choices.remember("16x1024-fp8", {16: 0})
        assert launches() == 0
        choices.remember("16x1024-fp8", {16: 2})
        with invariance.batch_invariant():
            assert launches() == 0


def test_refusals(gpu):
    a, one = moved((weights.int8(16, 256).values, torch.ones(1)), gpu.device)
    with pytest.raises(ValueError, match="each part of K must be a multiple of 128"):
        w8a8.cutlass_scaled_mm(a, a.T, one, one, torch.half, None, 4)
    with pytest.raises(ValueError, match="8 must divide N and K"):
        hopper.cutlass_matmul(a.half(), a[:9].half())
    if EMULATED:
        with emulator.SM_89.selected(), pytest.raises(ValueError, match="needs a Hopper GPU"):
            w8a8.cutlass_scaled_mm(a, a.T, one, one, torch.half, None, 2)
