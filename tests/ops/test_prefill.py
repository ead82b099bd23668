"""Long chunks by cuDNN. On the emulator only its call is replaced, and sizes are a 64th."""

import random
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from unittest import mock

import pytest
import torch

from octavo import ops
from octavo.ops import prefill, reference
from octavo.ops.checks.compare import fault
from octavo.ops.checks.hopper import HOPPER_TRIALS
from octavo.ops.checks.trials import Inputs
from octavo.ops.prefill import Chunk
from octavo.ops.runtime import fallbacks, invariance
from tests import emulator
from tests.emulator import cudnn
from tests.ops import harness
from tests.ops.harness import EMULATED, assert_close, ints, moved, random_cache

UNIT = 1 if EMULATED else 64
HEAD_SIZE = 16 if EMULATED else 128


@pytest.fixture(params=[emulator.SM_90] if EMULATED else harness.GPU_BACKENDS[:2], ids=str)
def gpu(request):
    with request.param.selected() as selected, cudnn.standing_in() if EMULATED else nullcontext():
        if not prefill.is_available(torch.device(selected.device), torch.bfloat16, HEAD_SIZE):
            pytest.skip("this GPU does not use cuDNN")
        yield selected


def step(sequences, dtype=torch.bfloat16, cached=None, page_size=16):
    """The arguments of `attention` for `(start, count)`s. What lies past a sequence is NaN."""
    lengths = [start + count for start, count in sequences]
    most = -(-max(lengths) // page_size)
    cache = random_cache(len(lengths) * most, 2, page_size, HEAD_SIZE, cached or dtype)
    if cached:
        cache = replace(cache, scales=torch.tensor([[0.5, 2], [0.25, 1]]))
    table = torch.randperm(len(cache.keys)).int().view(-1, most)
    for pages, length in zip(table, lengths, strict=True):
        unused = torch.arange(length, most * page_size)
        for part in () if cached else (cache.keys, cache.values):
            part[pages[unused // page_size], :, unused % page_size] = torch.nan
    starts = list(accumulate((count for _, count in sequences), initial=0))
    query = (2 * torch.randn(starts[-1], 8, HEAD_SIZE)).to(dtype)[:, :4]
    return query, cache, table, ints(starts), ints(lengths)


def check(gpu, sequences, long, sinks=False, **layout):
    sequences = [(UNIT * start, UNIT * count if count > 1 else count) for start, count in sequences]
    arguments = step(sequences, **layout)
    options = {"scale": HEAD_SIZE**-0.5, "sinks": torch.randn(4) + 4 if sinks else None}
    chunks = [Chunk(i, int(arguments[3][i]), *sequences[i]) for i in long]
    ours, keywords = moved((arguments, options), gpu.device)
    out = gpu.call(prefill.attend, chunks, *ours, **keywords)
    assert_close(out, reference.attention(*ours, **keywords).cpu())


@pytest.mark.parametrize(
    ("sequences", "long"),
    [
        ([(0, 32)], [0]),
        ([(0, 21)], [0]),
        ([(40, 1), (5, 20), (0, 0), (0, 3), (343, 27), (9, 1)], [1, 4]),
        ([(7, 150)], [0]),
    ],
    ids=["whole", "padded", "mixed, with every span", "two pieces"],
)
def test_chunks(gpu, sequences, long):
    check(gpu, sequences, long)


@pytest.mark.parametrize("start", [0, 37])
def test_sinks_count_once(gpu, start):
    check(gpu, [(start, 20)], [0], sinks=True, dtype=torch.float16)


@pytest.mark.parametrize("cached", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_with_pages_that_do_not_divide_a_granule(gpu, cached):
    check(gpu, [(70, 25)], [0], cached=cached, page_size=48)


@pytest.fixture
def emulated():
    with emulator.SM_90.selected(), cudnn.standing_in(flat_lse=True) as plans:
        yield plans


@pytest.mark.skipif(not EMULATED, reason="it has the emulator's sizes")
def test_random_steps(emulated):
    rng = random.Random(0)
    for _ in range(5):
        sequences = [(rng.randrange(90), rng.randrange(2, 30)) for _ in range(3)]
        check(emulator.SM_90, sequences, sorted(rng.sample(range(3), rng.randint(1, 3))))


def test_any_chunks_need_few_plans(emulated):
    _, cache, table, *_ = step([(0, 600)])
    query, rng = torch.zeros(160, 8, HEAD_SIZE).bfloat16()[:, :4], random.Random(0)

    def only_notes(*heads, scale):
        emulated.add(str([(x.shape, x.stride()) if torch.is_tensor(x) else x for x in heads]))
        return heads[0], torch.empty(heads[0].shape[:3])

    with mock.patch.multiple(
        prefill, _cudnn=only_notes, _C=mock.Mock(), attention=lambda *_, **k: query
    ):
        for _ in range(300):
            count = rng.randint(9, 160)
            chunk = Chunk(0, rng.randint(0, 160 - count), rng.randrange(440), count)
            prefill.attend([chunk], query, cache, table, None, ints([0]), scale=1.0)
    assert 25 < len(emulated) <= 33


def test_a_chunk_that_would_be_mostly_padding_is_not_long():
    starts, counts = [9000, 0, 0, 1000, 50000, 50000], [1, 4000, 1100, 1100, 800, 700]
    assert prefill.long_chunks(starts, counts) == [Chunk(1, 1, 0, 4000), Chunk(4, 6201, 50000, 800)]


def test_what_cudnn_lacks_stays_with_our_kernel(emulated):
    query, cache, *_ = step([(0, 1)])
    chunks = [Chunk(0, 0, 0, 16), Chunk(1, 16, 0, 48), Chunk(2, 64, 64, 16)]

    def chosen(query=query, **options):
        return prefill.chosen(chunks, query, cache, **{"scale": 1.0} | options)

    assert chosen() == chosen(sinks=torch.ones(4)) == chunks[1:]
    assert chosen(window=48) == chunks[1:2]
    for options in {"causal": False}, {"soft_cap": 9.0}, {"scale": 0.0}, {"query": query.float()}:
        assert not chosen(**options)
    assert not chosen(alibi_slopes=torch.ones(4)) and not chosen(last_keys=ints([0]))
    with invariance.batch_invariant():
        assert not chosen()


def test_a_shape_that_cudnn_refuses_costs_only_speed(emulated, monkeypatch, caplog):
    monkeypatch.setattr(prefill, "_cudnn", mock.Mock(side_effect=RuntimeError("no plan\nat all")))
    arguments = step([(3, 1), (0, 20)])
    out = prefill.attend_or_withdraw([Chunk(1, 1, 0, 20)], *arguments, scale=0.2)
    assert torch.equal(out, ops.attention(*arguments, scale=0.2))
    assert "(no plan)" in caplog.text and not prefill.is_available(out.device, out.dtype, 16)
    fallbacks.restore()


def test_a_check_does_not_pass_on_our_kernel_in_cudnns_place(emulated, monkeypatch):
    monkeypatch.setattr(prefill, "_cudnn", mock.Mock(side_effect=RuntimeError("no plan")))
    make = Inputs(torch.device("cpu"), torch.bfloat16)
    assert fault(lambda: HOPPER_TRIALS["cudnn attention"](make), make.dtype) == "raises: no plan"
