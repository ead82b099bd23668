"""What is particular to the GPU kernels."""

import subprocess
import sys
from textwrap import dedent

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.attention import split_tickets
from tests import emulator
from tests.ops.harness import assert_close, compare, ints, moved, random_cache, strided
from tests.ops.test_attention import MIXED, paged


def test_attention_over_a_large_uneven_batch(gpu):
    sequences = [(i % 3, i % 3 and 2 + i * 7 % 40) for i in range(70)]
    sequences[5], sequences[66], sequences[40] = (5, 900), (1, 1500), (90, 130)
    compare(gpu, "attention", *paged(sequences, 4, 1, 32, torch.bfloat16), scale=0.2)


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.3])
def test_attention_follows_a_peak_that_keeps_rising(gpu, scale):
    query, cache, table, *rest = paged([(1, 400), (80, 400)], 2, 1, 64, torch.float16)
    for pages in table:
        cache.keys[pages] *= torch.linspace(0.1, 4, len(pages))[:, None, None, None]
    compare(gpu, "attention", query, cache, table, *rest, scale=scale)


def test_decoding_with_a_bound_on_the_queries(gpu):
    arguments = paged([(1, 200), (0, 0), (1, 7)] * 8, 8, 2, 128, torch.bfloat16)
    compare(gpu, "attention", *arguments, scale=0.1, max_queries=1)


@pytest.mark.parametrize(
    ("sequences", "head_size", "options"),
    [
        ([(17, 1100)], 128, {}),
        ([(40, 1300), (1, 600), (20, 30)], 80, {"soft_cap": 3.0}),
        ([(19, 900)], 256, {"window": 600}),
        ([(17, 300), (1, 1200)], 512, {"sinks": torch.tensor([9.0, 6, 12, -3])}),
        ([(17, 600), (1, 600)], 64, {"sinks": torch.tensor([9.0, 6, 12, -3])}),
        ([(33, 600)], 32, {"causal": False}),
        ([(600, 600)], 16, {}),  # The first tile's second part has hardly a key.
    ],
)
def test_short_chunks_on_long_contexts(gpu, sequences, head_size, options):
    heads = 1 if sequences == [(600, 600)] else 4
    arguments = paged(sequences, heads, 1, head_size, torch.half, window=options.get("window", 0))
    compare(gpu, "attention", *arguments, scale=3 * head_size**-0.5, **options)


@pytest.mark.parametrize("parts", [2, 8, 9, 65, 75])
def test_parts_merge_to_the_same_bits_whichever_block_is_last(parts):
    arguments = paged([(2, 128 * parts + 5)], 3, 1, 16, torch.float16)
    with emulator.H100.selected() as gpu:
        options = {"scale": 1.0, "tickets": split_tickets(torch.device("cpu"))}
        forwards = compare(gpu, "attention", *arguments, **options)
        with emulator.watched(last_block_first=True) as launches:
            assert torch.equal(ops.attention(*moved(arguments, "cpu"), **options), forwards)
    assert [launch.busy for launch in launches] == [parts] and not options["tickets"].any()


def test_kernels_go_to_torchs_stream_even_if_dlpack_names_another():
    """A torch without a GPU gives DLPack the default stream, just as the faulty ROCm builds do."""
    code = """
        from unittest.mock import MagicMock
        import torch
        from octavo import _C
        side = MagicMock(cuda_stream=7)
        torch.cuda.Stream = torch.cuda.current_stream = lambda device: side
        torch.cuda.stream = MagicMock()
        print(_C.gpu_stream(0), _C.gpu_stream(0), torch.cuda.stream.call_count)
    """
    assert subprocess.check_output([sys.executable, "-c", dedent(code)]).split() == [
        b"7",
        b"7",
        b"1",
    ]


def test_portable_attention_on_32_lanes():
    with emulator.SM_75.selected() as gpu:
        compare(gpu, "attention", *paged(MIXED, 4, 2, 80, torch.float16), scale=0.1)


def test_attention_reads_shared_memory_without_bank_conflicts():
    with emulator.SM_89.selected() as gpu:
        before = emulator.library().bank_conflicts()
        for size in 64, 96, 128, 192, 256, 512:
            compare(
                gpu, "attention", *paged([(1, 40), (70, 70)], 1, 1, size, torch.half), scale=0.1
            )
            narrow = paged([(1, 40)], 1, 1, size, torch.half, cache_dtype=torch.float8_e4m3fn)
            compare(gpu, "attention", *narrow, scale=0.1)
        assert emulator.library().bank_conflicts() == before


@pytest.mark.parametrize("width", [8200, 20000])
def test_norm_of_a_row_wider_than_a_block(gpu, width):
    x, residual = torch.randn(2, 2, width).bfloat16()
    compare(gpu, "norm", x, torch.randn(width), eps=1e-5, center=True, residual=residual)


@pytest.mark.parametrize("gated", [False, True])
def test_linear(gpu, gated):
    x, weight, bias = strided(5, 64), torch.randn(48, 64) / 8, torch.randn(48)
    packed = ops.pack_linear(weight.to(gpu.device), bias.to(gpu.device), gated=gated)
    expected = reference.linear(x, weight, bias, "silu", gated=gated)
    assert_close(ops.linear(x.to(gpu.device), packed, "silu"), expected)


def test_pages_swap_out_and_back(gpu):
    original = random_cache(5, 2, 16, 64, torch.bfloat16)
    cache = moved(original, gpu.device)
    host = cache.swap_space(3)
    gpu.call(ops.copy_pages, host, cache, ints([[4, 0], [1, 2]]).to(gpu.device))
    gpu.call(ops.copy_pages, cache, host, ints([[0, 1], [2, 4]]).to(gpu.device))
    order = [0, 4, 2, 3, 1]
    assert_close(cache, ops.KVCache(original.keys[order], original.values[order]))


def test_indices_out_of_bounds_are_skipped(gpu):
    far = ints([2**31 - 1, -(2**31)]).to(gpu.device)
    cache = moved(random_cache(2, 1, 16, 16, torch.float16), gpu.device)
    x = torch.ones(2, 1, 16, dtype=torch.float16, device=gpu.device)
    before, table = moved(cache, "cpu"), torch.rand(4, 16, device=gpu.device)
    ops.rotate_and_cache(None, x, x, positions=far, cos_sin=table, cache=cache, slots=far)
    ops.copy_pages(cache, cache, far[None])
    ops.embed(x[:, 0], table, far)
    assert_close(cache, before)
    assert (x == 1).all()
    starts, lengths = moved((ints([0, 1, 2]), ints([3, 3])), gpu.device)
    assert not ops.attention(x, cache, far[:, None], starts, lengths, scale=1.0).any()


def test_a_misaligned_head_is_refused(gpu):
    key = moved(strided(2, 1, 16, dtype=torch.float16, pad=1), gpu.device)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        ops.rotate_and_cache(None, key)
