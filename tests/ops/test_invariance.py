"""Under `batch_invariant`, a GPU op gives a token the same bits whatever else is in its launch."""

import random

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks import hopper
from octavo.ops.checks.compare import fault
from octavo.ops.checks.trials import Inputs
from octavo.ops.runtime.invariance import batch_invariant
from octavo.ops.runtime.native import _C
from tests import emulator
from tests.ops import weights
from tests.ops.harness import EMULATED, assert_close, compare, ints, moved
from tests.ops.test_attention import MIXED, paged

FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def invariant():
    with batch_invariant():
        yield


@pytest.fixture
def dtype(gpu):
    """Where the emulator has float32, that also shows the smallest difference."""
    return torch.bfloat16 if gpu.supports(torch.bfloat16) else torch.float32


def attend(gpu, query, cache, table, chunks, **options):
    """Attention for several runs of one sequence's positions, as if each were a sequence."""
    rows = torch.cat([query[run.start : run.stop] for run in chunks])
    starts = ints([0, *torch.tensor([len(run) for run in chunks]).cumsum(0)])
    lengths = ints([run.stop for run in chunks])
    arguments = moved((rows, cache, table.repeat(len(chunks), 1), starts, lengths), gpu.device)
    most = max(map(len, chunks))
    out = gpu.call(ops.attention, *arguments, max_queries=most, **moved(options, gpu.device))
    return out.cpu().split([len(run) for run in chunks])


@pytest.mark.parametrize(
    ("size", "stored", "options"),
    [
        (64, None, {}),
        (48, FP8, {"window": 290, "sinks": torch.tensor([3.0, 0.5])}),
        (16, None, {"window": 37, "soft_cap": 9.0, "alibi_slopes": torch.tensor([0.02, 0.1])}),
        pytest.param(256, None, {}, marks=pytest.mark.extended),
        pytest.param(512, None, {"window": 150}, marks=pytest.mark.extended),
    ],
    ids=["plain", "fp8", "biased", "wide", "sliced"],
)
def test_attention_does_not_follow_the_chunk_or_the_batch(gpu, dtype, size, stored, options):
    query, cache, table, *_ = paged([(420, 420)], 2, 1, size, dtype, cache_dtype=stored)
    # Sharp enough that peaks move, and at different keys for the rows of one tile.
    arguments, options = (query * 4, cache, table), options | {"scale": size**-0.5}
    (whole,) = attend(gpu, *arguments, [range(340, 420)], **options)
    for batch in (
        [range(419, 420)],
        [range(383, 384), range(384, 385), range(5), range(377, 391)],
        [range(351, 401), *[range(400, 401)] * 9],
    ):
        for run, out in zip(batch, attend(gpu, *arguments, batch, **options), strict=True):
            if run.start >= 340:
                assert torch.equal(out, whole[run.start - 340 : run.stop - 340]), run


def test_a_long_context_has_the_same_bits_split_or_whole(gpu, dtype, monkeypatch):
    arguments = paged([(1, 4500)], 4, 1, 16, dtype)
    split = compare(gpu, "attention", *arguments, scale=1.0, max_queries=1)
    monkeypatch.setattr("octavo.ops.runtime.native._C.SPLIT_ROWS", 0)
    assert torch.equal(split, compare(gpu, "attention", *arguments, scale=1.0, max_queries=1))


@pytest.mark.parametrize(
    ("size", "options"),
    [(80, {}), (32, {"causal": False}), (32, {"window": 37, "sinks": torch.arange(4.0)})],
    ids=str,
)
def test_attention_is_right(gpu, dtype, size, options):
    arguments = paged(MIXED, 4, 2, size, dtype, window=options.get("window", 0))
    compare(gpu, "attention", *arguments, scale=size**-0.5, **options)


@pytest.mark.skipif(not EMULATED, reason="only the emulator counts blocks")
def test_one_long_sequence_fills_an_h100():
    with emulator.H100.selected():
        arguments = moved(paged([(1, 8192)], 32, 8, 16, torch.bfloat16), "cpu")
        with emulator.watched(idle=True) as launches:
            ops.attention(*arguments, scale=1.0, max_queries=1)
    assert launches[0].busy >= emulator.H100.processors


KINDS = {
    "dense": lambda n, k, dtype: (torch.randn(n, k) / k**0.5).to(dtype),
    "w4": lambda n, k, _: weights.grouped(n, k),
    "Q8_0": lambda n, k, _: ops.BlockWeight.random("Q8_0", n, k, k**-0.5, torch.Generator()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_linear_layer_does_not_follow_the_batch(gpu, dtype, kind):
    """It is deep enough to be split along K, and the sizes reach every tile."""
    weight, x = KINDS[kind](32, 1536, dtype), torch.randn(70, 1536).to(dtype)
    packed = ops.pack_linear(weight.to(gpu.device))

    def product(rows):
        return gpu.call(ops.linear, rows.to(gpu.device), packed).cpu()

    whole = product(x)
    for first, count in (69, 1), (3, 17), (20, 33):
        assert torch.equal(product(x[first : first + count]), whole[first : first + count])


@pytest.mark.extended
def test_more_tokens_than_a_workspace_holds(gpu, dtype):
    weight, x = weights.grouped(128, 8192), torch.randn(135, 8192).to(dtype).to(gpu.device)
    packed = ops.pack_linear(weight.to(gpu.device))
    whole = gpu.call(ops.linear, x, packed)
    for row in 0, 127, 134:
        assert torch.equal(gpu.call(ops.linear, x[row : row + 1], packed)[0], whole[row])


@pytest.mark.parametrize("seed", range(4))
def test_dense_products_are_right_in_every_tile(gpu, dtype, seed):
    rng = random.Random(seed)
    tokens, outputs = [(1, 5), (40, 199), (67, 180), (131, 197)][seed]
    depth, gated = rng.choice([8, 72, 200]), seed % 2 == 1
    rows = outputs * (1 + gated)
    weight, bias = (torch.randn(rows, depth) / depth**0.5).to(dtype), torch.randn(rows).to(dtype)
    x = torch.randn(tokens, depth).to(dtype)
    packed = ops.pack_linear(*moved((weight, bias), gpu.device), gated=gated)
    out = gpu.call(ops.linear, x.to(gpu.device), packed, "gelu")
    assert_close(out, reference.linear(x, weight, bias, "gelu", gated=gated))
    alone = gpu.call(ops.linear, x[-1:].to(gpu.device), packed, "gelu")
    assert torch.equal(alone, out[-1:])


@pytest.mark.skipif(not EMULATED, reason="a real Hopper runs this trial at its first start")
def test_cutlass_takes_many_tokens_only_if_its_bits_are_the_same(monkeypatch):
    def found():
        make = Inputs(torch.device("cpu"), torch.bfloat16)
        return fault(lambda: hopper.same_bits(make), torch.bfloat16)

    def in_two_parts(out, x, weight, _):
        halves = zip(x.chunk(2, 1), weight.chunk(2, 1), strict=True)
        first, second = (a.float() @ b.float().T for a, b in halves)
        out.copy_(first + second)

    with emulator.SM_90.selected():
        assert found() is None
        monkeypatch.setattr(_C, "cutlass_matmul", in_two_parts)
        assert "is off by" in found()
