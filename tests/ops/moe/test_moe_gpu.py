"""The grouped GEMM of a GPU: every tile and weight format, and how a tile is chosen."""

import json

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.moe.tiles import TILES, choose_tile
from tests import emulator
from tests.ops import weights
from tests.ops.harness import assert_close, compare, ints, moved, strided
from tests.ops.moe.test_moe import dense, lopsided_routing, random_experts, run


@pytest.mark.parametrize("tile", TILES, ids=str)
@pytest.mark.parametrize("make", [dense(torch.float16), weights.grouped], ids=["plain", "4-bit"])
def test_every_tile(gpu, tile, make):
    # The busiest expert needs two blocks, and K wraps round the ring of the smaller tiles.
    tokens, width = tile.tokens + 3, {8: 1608, 16: 840}.get(tile.tokens, 264)
    experts = random_experts(2, width, 24, make)
    ids = torch.ones(tokens, 2 if tile.tokens < 128 else 1, dtype=torch.int32)
    ids[1, 0] = 0
    x, scales = strided(tokens, width, dtype=torch.float16), torch.rand(ids.shape) / 2
    with (emulator.SM_90 if gpu == emulator.SM_89 and tile == TILES[-1] else gpu).selected():
        assert_close(*run(gpu, x, experts, scales, ids, tile=tile))


@pytest.mark.parametrize("kind", weights.KINDS)
def test_quantised_experts(gpu, kind):
    experts = random_experts(3, 136, 72, weights.KINDS[kind])
    x = torch.randn(5, 136).bfloat16()
    assert_close(*run(gpu, x, experts, *lopsided_routing(5, 3, 2)))


@pytest.mark.parametrize(("tokens", "width", "inner"), [(0, 8, 8), (3, 37, 19), (45, 72, 40)])
def test_odd_sizes_and_many_blocks(gpu, tokens, width, inner):
    experts = random_experts(7, width, inner, dense(torch.bfloat16))
    x = torch.randn(tokens, width).bfloat16()
    assert_close(*run(gpu, x, experts, *lopsided_routing(tokens, 7, 3), tile=TILES[0]))


@pytest.mark.parametrize("real", [0, 5, 9])
def test_rows_of_padding_change_no_other_row(gpu, real):
    experts = random_experts(7, 72, 40, dense(torch.bfloat16))
    x, routing = torch.randn(9, 72).bfloat16(), lopsided_routing(9, 7, 3)
    x[real:] = torch.nan
    packed = ops.pack_experts(7, *(lambda e, i=i: experts[e][i].to(gpu.device) for i in (0, 1)))
    rows, *chosen, count = moved((x, *routing, ints([real])), gpu.device)
    out = gpu.call(ops.fused_moe, rows, packed, *chosen, num_tokens=count)
    assert_close(out[:real], reference.fused_moe(x, experts, *routing)[:real])
    compare(gpu, "moe_align_block_size", routing[1], 4, 7, num_tokens=ints([real]))


def test_tuned_tiles_replace_the_rule(tmp_path, monkeypatch):
    def chosen(kind):
        return [choose_tile(torch.device("cpu"), kind, pairs, 8) for pairs in (2, 64, 9000)]

    rule, path = chosen("tuned"), tmp_path / "tiles.json"
    assert rule == [(8, 32), (16, 64), (128, 128)]
    path.write_text(json.dumps({"emulator": {"tuned": {"4": [16, 64], "512": [128, 256]}}}))
    monkeypatch.setenv("OCTAVO_MOE_TILES", str(path))
    assert chosen("tuned") == [(16, 64), (128, 256), (128, 256)] and chosen("other") == rule
    monkeypatch.setenv("OCTAVO_MOE_TILES", str(tmp_path / "missing.json"))
    with pytest.raises(ValueError, match=r"cannot read tiles from .*missing\.json"):
        chosen("tuned")
