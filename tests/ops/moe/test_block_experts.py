"""Experts whose weights are blocks, on every backend."""

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.moe.tiles import TILES
from tests.ops import weights
from tests.ops.harness import assert_close, threads
from tests.ops.moe.test_moe import lopsided_routing, pack, run


def random_experts(count, width, inner, gate, up, down):
    def gate_up():
        return ops.concatenate([weights.blocks(type, inner, width) for type in (gate, up)])

    return [(gate_up(), weights.blocks(down, width, inner)) for _ in range(count)]


@pytest.mark.parametrize(
    "types", [("MXFP4",) * 3, ("Q4_K", "Q4_K", "Q6_K"), ("IQ2_XS", "Q3_K", "NVFP4")], ids="-".join
)
@pytest.mark.parametrize("cut", [False, True])
def test_experts_of_blocks(backend, types, cut):
    dtype = torch.float16 if ops.is_gpu(torch.device(backend.device)) else torch.float32
    experts = random_experts(3, 256, 104 if cut else 72, *types)
    if cut:  # As a second rank has them.
        rows = torch.cat([torch.arange(32, 104), torch.arange(136, 208)])
        experts = [(first[rows], second.columns(32, 104)) for first, second in experts]
    x = (torch.randn(5, 256) / 2).to(dtype)
    assert_close(*run(backend, x, experts, *lopsided_routing(5, 3, 2)))


@pytest.mark.parametrize("tile", [TILES[1], TILES[2], TILES[4]], ids=str)
def test_tiles_of_block_experts(gpu, tile):
    experts, tokens = random_experts(2, 160, 32, "Q4_0", "Q4_0", "Q8_0"), tile.tokens + 3
    ids = torch.ones(tokens, 1, dtype=torch.int32)
    ids[1, 0] = 0
    x, scales = torch.randn(tokens, 160).bfloat16(), torch.rand(tokens, 1) / 2
    assert_close(*run(gpu, x, experts, scales, ids, tile=tile))


@pytest.mark.parametrize("gate", ["Q4_K", "Q8_0"])
def test_a_token_has_the_same_bits_in_any_batch_when_inputs_are_rounded(cpu, gate):
    experts = random_experts(4, 256, 96, gate, "Q4_K", "MXFP4")
    packed = pack(experts).rounding_inputs()
    x, (scales, ids) = torch.randn(200, 256), lopsided_routing(200, 4, 2)
    whole, exact = (
        ops.fused_moe(x, packed, scales, ids),
        reference.fused_moe(x, experts, scales, ids),
    )
    assert 0 < (whole - exact).norm() < 0.02 * exact.norm()
    for tokens, count in (1, 1), (2, 3), (13, 2):
        rows = slice(7, 7 + tokens)
        with threads(count):
            assert torch.equal(ops.fused_moe(x[rows], packed, scales[rows], ids[rows]), whole[rows])


def test_experts_that_cannot_be_packed_are_refused():
    mixed, alike = (random_experts(1, 32, 32, gate, "Q4_0", "Q4_0") for gate in ("Q8_0", "Q4_0"))
    with pytest.raises(ValueError, match="experts 0 and 1 differ"):
        pack(mixed + alike)
    with pytest.raises(ValueError, match="only its gate's"):
        pack([(mixed[0][0][8:], mixed[0][1])])
    with pytest.raises(ValueError, match="experts with biases"):
        pack(mixed, biases=(torch.zeros(1, 64), torch.zeros(1, 32)))
