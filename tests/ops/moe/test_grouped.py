"""The experts on Hopper. In the emulator, plain loops stand in for CUTLASS, and nothing else."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.gemm.hopper import has_hopper_kernel
from octavo.ops.moe.tiles import CUTLASS, TILES, choose_tile
from octavo.ops.runtime import choices, invariance
from tests import emulator
from tests.ops import harness, weights
from tests.ops.gemm.test_w8a8 import square_blocks
from tests.ops.harness import EMULATED, assert_close, ints, moved, strided
from tests.ops.moe.test_moe import dense, lopsided_routing, pack, random_experts, run

CLAMPED = ops.ClampedSwiGLU(1.5, 1.7, 1.0)


@pytest.fixture(params=[emulator.SM_90] if EMULATED else harness.GPU_BACKENDS, ids=str)
def gpu(request):
    with request.param.selected() as selected:
        if not has_hopper_kernel("grouped_experts", torch.device(selected.device)):
            pytest.skip("this GPU has no such kernel")
        yield selected


@pytest.mark.parametrize(
    ("tokens", "count", "width", "inner", "dtype"),
    [
        (0, 2, 8, 8, torch.float16),
        (1, 70, 72, 24, torch.float16),
        (140, 3, 40, 72, torch.bfloat16),
        (2, 2, 2056, 8, torch.bfloat16),
    ],
)
def test_16_bits(gpu, tokens, count, width, inner, dtype):
    experts = random_experts(count, width, inner, dense(dtype))
    x, shared, gate = (strided(tokens, size, dtype=dtype, pad=3) for size in (width, width, 1))
    routing = lopsided_routing(tokens, count, 2)
    assert_close(*run(gpu, x, experts, *routing, tile=CUTLASS, shared=shared, shared_gate=gate))


@pytest.mark.parametrize(("gated", "activation"), [(True, CLAMPED), (False, "relu2")])
def test_biases_and_activations(gpu, gated, activation):
    make, rows = dense(torch.bfloat16), 48 if gated else 24
    experts = [(make(rows, 40), make(40, 24)) for _ in range(3)]
    biases = torch.randn(3, rows) / 2, torch.randn(3, 40)
    x, routing = torch.randn(5, 40).bfloat16(), lopsided_routing(5, 3, 2)
    packed, (rows, *chosen) = (
        pack(experts, gpu.device, gated, biases),
        moved((x, *routing), gpu.device),
    )
    out = gpu.call(ops.fused_moe, rows, packed, *chosen, activation, tile=CUTLASS)
    assert_close(
        out, reference.fused_moe(x, experts, *routing, activation, gated=gated, biases=biases)
    )


def as_fp8(x):
    blocks = x.float().unflatten(1, (-1, 128))
    scales = blocks.abs().amax(2, keepdim=True) / 448
    return ((blocks * (1 / scales)).to(torch.float8_e4m3fn).double() * scales).flatten(1)


def with_fp8_inputs(x, experts, routing, biases):
    """In float64, but for the rounding of each layer's inputs."""
    out = torch.zeros(x.shape, dtype=torch.float64)
    for token, (row, scales, ids) in enumerate(zip(x.split(1), *routing, strict=True)):
        for scale, e in zip(scales, ids, strict=True):
            hidden = reference.linear(as_fp8(row), experts[e][0], biases[0][e], "silu", gated=True)
            out[token] += scale * reference.linear(as_fp8(hidden), experts[e][1], biases[1][e])[0]
    return out


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(square_blocks, torch.bfloat16), (weights.fp8, torch.float16), (square_blocks, torch.float32)],
)
def test_fp8(gpu, make, dtype):
    experts = random_experts(3, 384, 256, make)
    biases = torch.randn(3, 512) / 4, torch.randn(3, 384) / 16
    x = (torch.randn(6, 384) * torch.rand(6, 3).repeat_interleave(128, 1) * 2).bfloat16().to(dtype)
    packed, routing = pack(experts, gpu.device, biases=biases), lopsided_routing(6, 3, 2)
    rows, *chosen = moved((x, *routing), gpu.device)
    out = gpu.call(ops.fused_moe, rows, packed, *chosen).cpu()
    assert packed.codes == "fp8" and out.dtype == dtype

    def error(expected):
        return ((out - expected).norm(dim=1) / expected.norm(dim=1)).max()

    # The first products are rounded to bfloat16, which moves about one hidden value in ten to the
    # next code. Rounding them all costs 2.6%, and the inputs' rounding as much in each factor.
    assert error(with_fp8_inputs(x, experts, routing, biases)) < 2**-5
    assert error(reference.fused_moe(x.double(), experts, *routing, biases=biases)) < 0.08


@pytest.mark.parametrize("real", [0, 4, 6])
def test_other_ranks_experts_and_padding_add_nothing(gpu, real):
    experts = random_experts(3, 40, 24, dense(torch.bfloat16))
    ids = ints([[2, -1], [-1, 3], [7, 0], [2, 0], [0, 2], [1, 2]])
    (x, shared), scales = torch.randn(2, 6, 40).bfloat16(), torch.rand(6, 2)
    x[real:] = torch.nan
    rows, *chosen, own, count = moved((x, scales, ids, shared, ints([real])), gpu.device)
    options = {"shared": own, "num_tokens": count, "tile": CUTLASS}
    # Stale places that look right must not be followed.
    with mock.patch("torch.empty_like", torch.zeros_like):
        out = gpu.call(ops.fused_moe, rows, pack(experts, gpu.device), *chosen, **options)
    assert_close(out[:real], reference.fused_moe(x, experts, scales, ids, shared=shared)[:real])


def test_which_experts_have_fp8_inputs():
    def codes(up, down=None):
        read = mock.Mock(side_effect=[up, down or up])
        packed = ops.pack_experts(1, read, read, gated=False)
        assert read.call_count == 2
        return packed.codes

    fp8 = weights.fp8(128, 128)
    with emulator.SM_90.selected():
        assert codes(fp8) == codes(fp8, replace(fp8, inputs=ops.InputScaling(0.1))) == "fp8"
        assert codes(fp8, replace(fp8, inputs=None)) == codes(weights.fp8(64, 64)) == "e4m3"
        assert codes(weights.fp8(256, 256, 128)) == "e4m3"  # Each row has its own scales.
        with pytest.raises(ValueError, match="differ in dtype or quantisation"):
            pack([(fp8, fp8), (weights.int8(128, 128), fp8)], gated=False)
        x, routing = torch.ones(1, 128).half(), (torch.ones(1, 1), ints([[0]]))
        with pytest.raises(ValueError, match="no choice of tile"):
            ops.fused_moe(x, pack([(fp8, fp8)], gated=False), *routing, tile=TILES[0])
    with emulator.SM_89.selected():
        assert codes(fp8) == "e4m3"
        with pytest.raises(ValueError, match="CUTLASS needs Hopper"):
            ops.fused_moe(x, pack([(fp8, fp8)], gated=False), *routing, tile=CUTLASS)


def test_the_choice_of_kernel():
    def chosen(cutlass=True):
        return [
            choose_tile(torch.device("cpu"), "kind", pairs, 8, cutlass) for pairs in (2, 64, 9000)
        ]

    assert chosen() == [(8, 32), (16, 64), CUTLASS] and chosen(False)[2] == (128, 128)
    choices.remember("kind", {8: TILES[1], 512: CUTLASS, 1024: TILES[4]})
    assert chosen() == [(16, 64), CUTLASS, (128, 256)] and chosen(False)[1] == (16, 64)
    with invariance.batch_invariant():
        assert chosen() == [(64, 128), (64, 128), (128, 128)]


@pytest.mark.parametrize(
    "make",
    [dense(torch.float16), weights.grouped, lambda n, k: weights.blocks("Q8_0", n, k), weights.fp8],
    ids=["plain", "4-bit", "blocks", "fp8"],
)
def test_a_token_has_the_same_bits_in_any_batch(gpu, make):
    packed = pack(random_experts(1, 128, 128, make), gpu.device)
    batch = moved((torch.randn(44, 128).half(), torch.rand(44, 1), ints([[0]] * 44)), gpu.device)

    def run_rows(rows):
        x, *routing = (each[rows] for each in batch)
        return ops.fused_moe(x, packed, *routing)

    with invariance.batch_invariant():  # The whole batch takes a larger tile.
        assert torch.equal(run_rows(slice(30, 36)), run_rows(slice(None))[30:36])
