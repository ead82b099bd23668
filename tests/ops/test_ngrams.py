"""Hashing n-grams and fetching their rows: against transformers, and a format's own reader."""

import itertools
import random

import pytest
import torch

from octavo import ops
from tests.ops.harness import assert_close, compare, ints, moved, strided, threads

FP8, END = torch.float8_e4m3fn, 248_044


@pytest.fixture(scope="module", params=[2, 3, 5])
def theirs(request):
    """transformers' module, changed to give the rows' numbers, and the op's arguments for it."""
    from transformers import Qwen4MoeTextConfig
    from transformers.models.qwen4_moe.modeling_qwen4_moe import Qwen4MoeTextNGramEmbedding

    sizes = {"ngram_size": request.param, "heads_per_ngram": 2, "ngram_vocab_size_base": 500}
    module = Qwen4MoeTextNGramEmbedding(Qwen4MoeTextConfig(eos_token_id=END, **sizes), 8, 0)
    table = module.ngram_embedding.weight
    module.ngram_embedding.weight.data = torch.arange(float(len(table)))[:, None]
    heads = module.ngram_heads_vocab_sizes.int(), module.ngram_heads_offsets.int()
    return lambda ids: module(ids[None], None)[0].int(), (module.layer_multipliers, *heads)


def hashed(backend, ids, constants, states, lengths, sources, targets):
    slots = map(ints, ([0, *itertools.accumulate(lengths)], sources, targets))
    return compare(backend, "hash_ngrams", ids, *constants, states, *slots, boundary=END)


def test_hashes_are_those_of_transformers_however_a_sequence_is_cut(backend, theirs):
    expected, constants = theirs
    rng, remembered = random.Random(0), len(constants[0]) - 1
    ids = ints([rng.choice([0, END, *rng.sample(range(248_320), 4)]) for _ in range(150)])
    padded = [0] * remembered + (ids + 1).tolist()
    after = torch.tensor([padded[i + 1 : i + 1 + remembered] for i in range(len(ids))]).float()
    for count, cuts in (1, 0), (3, 4), (2, 90):
        # The pieces run at once, as different sequences, each in place from the state before it.
        starts = [0, *sorted(rng.sample(range(1, len(ids)), cuts))]
        lengths = [end - start for start, end in itertools.pairwise([*starts, len(ids)])]
        sources = [start - 1 for start in starts]
        last = ([-1] * (n - 1) + [s % len(ids)] for n, s in zip(lengths, sources, strict=True))
        with threads(count):
            out = hashed(
                backend, ids, constants, after, lengths, sources, [*itertools.chain(*last)]
            )
        assert torch.equal(out.cpu(), expected(ids))


def test_snapshots_drafts_and_empty_sequences(backend, theirs):
    _, constants = theirs
    ids, states = ints(range(9)), torch.randint(99, (8, len(constants[0]) - 1)).float()
    targets = [3, 4, 0, 5, -1, 6, -1, -1, 7]
    hashed(backend, ids, constants, states, [3, 0, 1, 5], [0, 99, -1, 1], targets)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16, FP8])
def test_a_rank_gives_its_own_rows_and_zeros(backend, activations, stored):
    out, ids = strided(2, 3, 101, dtype=activations), ints([[9, 10, 16], [17, -1, 12]])
    compare(backend, "gather_rows", out, strided(7, 101, dtype=stored), ids, None, 0.3, first=10)


def test_nvfp4_rows_are_those_of_the_canonical_weight(backend):
    codes, scales = torch.randint(256, (5, 32), dtype=torch.uint8), (torch.rand(5, 4) * 9).to(FP8)
    arguments = torch.empty(1, 5, 64), codes, ints([range(5)]), scales, 0.25
    compare(backend, "gather_rows", *arguments)
    out, *others = moved(arguments, backend.device)
    ops.gather_rows(out, *others)
    assert_close(out[0], ops.BlockWeight.from_nvfp4(codes, scales, torch.tensor(0.25)).dequantize())


def test_bad_arguments_are_named():
    def call(longest=2, sizes=(5,), source=0):
        constants = torch.ones(longest, dtype=torch.int64), ints(sizes), ints(sizes)
        slots = torch.zeros(1, longest - 1), ints([0, 1]), ints([source]), ints([0])
        ops.hash_ngrams(ints([1]), *constants, *slots, boundary=0)

    for change, message in [
        ({"longest": 9}, "from 2 to 8 tokens"),
        ({"longest": 3}, "as many heads"),
        ({"sizes": [0]}, "a positive size"),
        ({"source": 1}, "a slot is outside the states"),
    ]:
        with pytest.raises(ValueError, match=message):
            call(**change)
