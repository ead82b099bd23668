import itertools

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops.harness import (
    FLOATS,
    assert_close,
    compare,
    ints,
    moved,
    random_cache,
    strided,
    threads,
)

# (queries, length): decode, whole prefill, a chunk after cached context, and padding.
MIXED = [(1, 1), (1, 300), (19, 19), (0, 0), (70, 290), (2, 17), (1, 16), (0, 5)]


def paged(sequences, heads, kv_heads, head_size, dtype, page_size=16, window=0, cache_dtype=None):
    """Attention's arguments, with shuffled pages and NaN wherever no query may look."""
    width = max(-(-length // page_size) for _, length in sequences)
    pages = len(sequences) * width
    cache = random_cache(pages, kv_heads, page_size, head_size, cache_dtype or dtype)
    table = torch.randperm(pages).int().view(-1, width)
    at = torch.arange(width * page_size)
    for row, (queries, length) in zip(table, sequences, strict=True):
        oldest = max(length - queries - window + 1, 0) if window else 0
        unseen = at[(at < oldest) | (at >= length)]
        for stored in cache.keys, cache.values:
            stored[row[unseen // page_size], :, unseen % page_size] = torch.nan
        row[: oldest // page_size] = -1
        row[-(-length // page_size) :] = -1
    starts = ints([0, *itertools.accumulate(queries for queries, _ in sequences)])
    query = strided(int(starts[-1]), heads, head_size, dtype=dtype)
    return query, cache, table, starts, ints([length for _, length in sequences])


@pytest.mark.parametrize("head_size", [16, 32, 48, 64, 80, 96, 112, 128, 192, 256])
def test_head_sizes(backend, dtype, head_size):
    compare(backend, "attention", *paged(MIXED, 4, 2, head_size, dtype), scale=head_size**-0.5)


@pytest.mark.parametrize(
    ("head_size", "cache_dtype"), [(320, None), (512, None), (512, torch.float8_e4m3fn)], ids=str
)
def test_the_widest_heads(backend, dtype, head_size, cache_dtype):
    sequences = [(1, 270), (0, 0), (21, 40), (5, 17)]
    arguments = paged(sequences, 4, 1, head_size, dtype, cache_dtype=cache_dtype)
    compare(backend, "attention", *arguments, scale=head_size**-0.5)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 3), (9, 3), (7, 1), (71, 1)])
@pytest.mark.parametrize("page_size", [16, 48])
def test_query_groups(backend, dtype, heads, kv_heads, page_size):
    sequences = [(1, 270), (9, 50), (1, 3)]
    arguments = paged(sequences, heads, kv_heads, 32, dtype, page_size)
    compare(backend, "attention", *arguments, scale=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": 1},
        {"window": 37},
        {"window": 260, "causal": False},
        {"soft_cap": 1.5},
        {"alibi_slopes": torch.tensor([0.5, 0.1, 0.02, 0.0])},
        {"sinks": torch.tensor([3.0, -200.0, 0.5, 200.0]), "window": 128},
        {"window": 20, "soft_cap": 50.0, "alibi_slopes": torch.tensor([0.3, 0.2, 0.1, 0.4])},
    ],
    ids=lambda options: "+".join(options),
)
def test_masks_and_biases(backend, dtype, options):
    arguments = paged(MIXED, 4, 2, 64, dtype, window=options.get("window", 0))
    compare(backend, "attention", *arguments, scale=0.15, **options)


@pytest.mark.parametrize(("head_size", "window"), [(32, 0), (32, 9), (512, 0)])
def test_the_tokens_of_a_span_see_each_other(backend, dtype, head_size, window):
    """Spans cross a block of keys and a tile of rows, touch each other, and end a sequence."""
    sequences = [(70, 290), (1, 20), (6, 6)]
    last_keys = [0] * 5 + [264] * 40 + [269] * 5 + [0] * 10 + [999] * 10 + [0] + [0, 4, 4, 4, 4, 0]
    arguments = paged(sequences, 2, 1, head_size, dtype, window=window)
    options = {"scale": head_size**-0.5, "window": window, "last_keys": ints(last_keys)}
    compare(backend, "attention", *arguments, **options)


def test_a_span_is_attention_that_is_not_causal(cpu):
    arguments = paged([(40, 300)], 4, 2, 32, torch.float32)
    spanned = ops.attention(*arguments, scale=0.2, last_keys=ints([299] * 40))
    assert torch.equal(spanned, ops.attention(*arguments, scale=0.2, causal=False))
    with pytest.raises(ValueError, match="further than the next"):
        ops.attention(*arguments, scale=0.2, last_keys=ints([299] + [0] * 39))


def test_queries_may_outnumber_keys_unless_causal(backend, dtype):
    arguments = paged([(2, 1), (70, 5), (0, 0), (1, 40), (20, 17)], 2, 2, 32, dtype)
    compare(backend, "attention", *arguments, scale=0.2, causal=False)


def test_long_decode(backend, dtype):
    compare(backend, "attention", *paged([(1, 2100), (1, 513)], 8, 2, 64, dtype), scale=0.125)


@pytest.mark.parametrize("cache_dtype", FLOATS)
@pytest.mark.parametrize("window", [0, 100])
def test_a_query_has_the_same_bits_as_prefill_chunk_or_decode(cpu, cache_dtype, window):
    query, cache, table, starts, lengths = paged(
        [(600, 600)], 6, 2, 64, torch.float32, cache_dtype=cache_dtype
    )
    options = {"scale": 0.3, "window": window}
    arguments = cache, table, starts, lengths
    # One level rounds the queries and weights that meet a bfloat16 cache to that type.
    rounds = cpu.level == "avx512_bf16" and cache_dtype == torch.bfloat16
    compare(cpu, "attention", query.bfloat16() if rounds else query, *arguments, **options)
    whole = ops.attention(query, *arguments, **options)
    for start, end in (0, 1), (255, 256), (256, 257), (250, 263), (301, 600), (599, 600):
        part = query[start:end], cache, table, ints([0, end - start]), ints([end])
        for count in 1, 2, 5:
            with threads(count):
                assert torch.equal(ops.attention(*part, **options), whole[start:end])


@pytest.mark.parametrize(
    "options", [{}, {"window": 300, "sinks": torch.arange(6.0)}, {"causal": False}], ids="+".join
)
def test_threads_that_share_out_blocks_of_keys_give_the_bits_of_one(cpu, options):
    sequences = [(1, 1300), (0, 0), (4, 514), (1, 3), (2, 700)]
    arguments = paged(sequences, 6, 2, 32, torch.bfloat16, window=options.get("window", 0))
    arguments = arguments[0].float(), *arguments[1:]
    with threads(1):
        alone = ops.attention(*arguments, scale=0.3, **options)
    for count in 3, 7, 20:
        with threads(count):
            assert torch.equal(ops.attention(*arguments, scale=0.3, **options), alone)


@pytest.mark.parametrize(("head_size", "rotary_size"), [(64, 64), (80, 20), (256, 128), (16, 0)])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("normed", [False, True])
def test_rotate_and_cache(backend, dtype, head_size, rotary_size, interleaved, normed):
    query, key, value = strided(5, 10, head_size, dtype=dtype).split([6, 2, 2], dim=1)
    angles = torch.randn(40, rotary_size // 2)
    compare(
        backend,
        "rotate_and_cache",
        query,
        key,
        value,
        norm_weights=tuple(torch.randn(2, head_size)) if normed else None,
        positions=ints([0, 39, 7, 7, 20]),
        cos_sin=torch.cat([angles.cos(), angles.sin()], 1) if rotary_size else None,
        interleaved=interleaved,
        cache=random_cache(3, 2, 32, head_size, dtype),
        slots=ints([95, 0, -1, 33, 32]),
    )


@pytest.mark.parametrize("head_size", [48, 512])
@pytest.mark.parametrize("keys_as_values", [False, True])
def test_values_are_normed_and_may_be_the_keys(backend, dtype, head_size, keys_as_values):
    def write(source, device):
        query, key, value, *weights, table, cache, positions, slots = moved(given, device)
        value = key if keys_as_values else value
        options = {"positions": positions, "cos_sin": table, "cache": cache, "slots": slots}
        source(query, key, value, norm_weights=weights, normalize_values=True, **options)
        return query, key, value, cache

    heads = [3 * torch.randn(3, count, head_size).to(dtype) for count in (6, 3, 3)]
    cache = random_cache(2, 3, 16, head_size, dtype)
    given = *heads, *torch.randn(2, head_size), torch.rand(4, head_size), cache
    given += ints([3, 0, 1]), ints([17, -1, 2])
    ours = write(ops.rotate_and_cache, backend.device)
    assert_close(ours, write(reference.rotate_and_cache, "cpu"))


def test_rotary_alone(backend, dtype):
    key, table = strided(2, 3, 32, dtype=dtype), torch.rand(4, 32)
    compare(backend, "rotate_and_cache", None, key, positions=ints([3, 1]), cos_sin=table)


def test_a_narrow_cache_saturates(cpu):
    key, cache = torch.full((1, 1, 16), 1e6), random_cache(1, 1, 16, 16, torch.float16)
    compare(cpu, "rotate_and_cache", None, key, -key, cache=cache, slots=ints([3]))


def test_copy_pages(backend, dtype):
    target, source = (random_cache(pages, 3, 16, 48, dtype) for pages in (4, 7))
    compare(backend, "copy_pages", target, source, ints([[6, 0], [2, 3], [2, 1]]))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_reaches_no_earlier_token(backend, dtype, bad):
    device = torch.device(backend.device)
    query, key, value = torch.randn(3, 24, 1, 32).to(device, dtype)
    sequences = [ints(each).to(device) for each in ([[0, 1]], [0, 24], [24])]

    def attend():
        cache = ops.KVCache.allocate(2, 1, 16, 32, dtype, device)
        ops.rotate_and_cache(None, key, value, cache=cache, slots=ints(range(24)).to(device))
        return ops.attention(query, cache, *sequences, scale=0.2)

    sound = attend()
    value[19, 0, 5] = bad
    spoilt = attend()
    assert torch.equal(spoilt[:19], sound[:19])
    assert bad == torch.inf or spoilt[19:].isnan().all()
