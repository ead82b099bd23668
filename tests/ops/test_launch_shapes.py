"""Whether a step fills an H100, and does no work for nothing, by the emulator's count of blocks."""

import pytest
import torch

from octavo import ops
from octavo.ops.moe.tiles import TILES
from tests import emulator
from tests.ops import weights
from tests.ops.harness import ints

PROCESSORS = emulator.H100.processors


@pytest.fixture(autouse=True)
def on_an_h100():
    with emulator.H100.selected():
        yield


def attention_launches(sequences, queries, length, stored=torch.bfloat16):
    """With the heads of Llama-3.1-8B."""
    cache = ops.KVCache.allocate(1, 8, 16, 128, stored)
    query = torch.zeros(sequences * queries, 32, 128, dtype=torch.bfloat16)
    table = torch.zeros(sequences, 4096, dtype=torch.int32)
    batch = table, ints(range(0, len(query) + 1, queries)), ints([length] * sequences)
    with emulator.watched(idle=True) as launches:
        ops.attention(query, cache, *batch, scale=0.1, max_queries=queries)
    return launches


@pytest.mark.parametrize("queries", [17, 32, 100])
def test_a_short_chunk_on_a_long_context_fills_the_gpu_in_one_wave(queries):
    prefill, _, decode = attention_launches(1, queries, 32768)
    assert 1.9 * PROCESSORS < prefill.busy <= 2 * PROCESSORS  # Two blocks fit on a processor.
    assert decode.busy == 0


def test_a_prompt_with_tiles_enough_is_not_split():
    assert attention_launches(1, 1024, 1024)[0].busy == 1024 * 32 // 128


@pytest.mark.parametrize(
    ("sequences", "queries", "length", "stored"),
    [
        (1, 1, 32768, torch.bfloat16),
        (1, 1, 32768, torch.float8_e4m3fn),
        (1, 6, 32768, torch.bfloat16),
        (24, 1, 4096, torch.bfloat16),
    ],
)
def test_decoding_fills_the_gpu_with_one_launch(sequences, queries, length, stored):
    (decode,) = attention_launches(sequences, queries, length, stored)
    assert 2 * PROCESSORS <= decode.busy <= 4 * PROCESSORS


@pytest.mark.parametrize(("tokens", "unpacks"), [(16, False), (512, False), (513, True)])
def test_narrow_weights_are_unpacked_for_many_tokens_only(tokens, unpacks, monkeypatch):
    products = []
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *_: products.append(x) or x)
    packed = ops.pack_linear(weights.grouped(4096, 4096 if tokens == 16 else 1024, 4, 128))
    with emulator.watched(idle=True) as launches:
        ops.linear(torch.zeros(tokens, packed.in_features).half(), packed)
    (launch,) = launches
    assert len(products) == unpacks and launch.busy == launch.blocks >= PROCESSORS


def test_no_expert_is_read_for_a_row_of_padding():
    packed = ops.pack_experts(
        16, lambda _: torch.ones(32, 32).half(), lambda _: torch.ones(32, 16).half()
    )
    x, ids = torch.ones(8, 32).half(), torch.arange(16).int().view(8, 2)
    with emulator.watched() as launches:
        ops.fused_moe(x, packed, torch.ones(8, 2), ids, tile=TILES[0], num_tokens=ints([5]))
    assert [launch.busy for launch in launches[1:]] == [10, 10]  # A block to an expert.
