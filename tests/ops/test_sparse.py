"""An indexer's selection, and attention over rows, against their references."""

import random
from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch

from octavo import ops
from octavo.ops import reference, sparse
from octavo.ops.runtime import invariance
from tests.ops import harness
from tests.ops.harness import assert_close, ints, strided

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class Step:
    """Sequences as `(queries, length)`, and after their tokens one row of padding."""

    sequences: tuple

    @property
    def tokens(self):
        return sum(queries for queries, _ in self.sequences)

    @property
    def layout(self):
        queries, lengths = zip(*self.sequences, strict=True)
        return ints([0, *accumulate(queries)]), ints(lengths)

    def source(self, width, dtype, *, heads=1, entries=16, ratio=1, value_size=0, window=0):
        """Shuffled pages with gaps between them. Rows that no token sees are NaN."""
        each = max(-(-(length // ratio) // entries) for _, length in self.sequences) + 1
        table = torch.randperm(each * len(self.sequences)).view(-1, each).int()

        def cache(size):
            rows = torch.randn(table.numel(), heads, entries + 1, size)
            for pages, (_, length) in zip(table, self.sequences, strict=True):
                unseen = torch.arange(length // ratio, each * entries)
                rows[pages[unseen // entries], :, unseen % entries] = torch.nan
            return rows.to(dtype)[:, :, :entries]

        keys, values = cache(width), cache(value_size) if value_size else None
        for pages, (queries, length) in zip(table, self.sequences, strict=True):
            pages[: max(length - queries + 1 - window, 0) // entries if window else 0] = -1
        scales = torch.rand(2, heads) + 0.5 if dtype.itemsize == 1 else None
        return ops.RowSource(keys, table, values, ratio, window, scales=scales)

    def selected(self, source, most):
        """With a random selection, of no entries for some tokens."""
        indices = torch.full((self.tokens + 1, most), 1 << 20, dtype=torch.int32)
        ends = [n for queries, length in self.sequences for n in range(length - queries, length)]
        counts = [min((n + 1) // source.ratio, random.choice([0, 5, most, most])) for n in ends]
        for row, end, count in zip(indices, ends, counts, strict=False):
            row[:count] = torch.randperm((end + 1) // source.ratio)[:count].sort().values
        return replace(source, selection=ops.Selection(indices, ints([*counts, -7])))


MIXED = Step(((1, 420), (0, 0), (3, 150), (5, 5)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    random.seed(0)


def on(backend, value):
    if isinstance(value, ops.RowSource):
        moved = {name: harness.moved(item, backend.device) for name, item in vars(value).items()}
        selection = value.selection and ops.Selection(*moved["selection"])
        return ops.RowSource(**moved | {"selection": selection})
    if isinstance(value, list):
        return [on(backend, item) for item in value]
    return harness.moved(value, backend.device)


def call(backend, op, *args, **options):
    return backend.call(op, *(on(backend, arg) for arg in args), **on(backend, options))


def check_attention(backend, step, query, sources, **options):
    arguments, options = (query, sources, *step.layout), {"scale": 0.07} | options
    ours = call(backend, ops.attend_rows, *arguments, **options)[: step.tokens]
    assert_close(ours, reference.attend_rows(*arguments, **options)[: step.tokens])
    return ours


def whole_numbers(step, heads, width, dtype, stored, **shape):
    """An indexer's inputs whose scores are exact in any order of summation, and often equal."""
    source = step.source(width, torch.float32, **shape)
    source = replace(source, keys=source.keys.round().to(stored))
    query = strided(step.tokens + 1, heads, width, dtype=dtype).round_()
    return query, strided(step.tokens + 1, heads, dtype=dtype).round_(), source


def check_selection(backend, step, inputs, **options):
    ours = call(backend, ops.select_entries, *inputs, *step.layout, **options)
    theirs = reference.select_entries(*inputs, *step.layout, **options)
    for found, right in zip(ours, theirs, strict=True):
        assert torch.equal(found[: step.tokens].cpu(), right[: step.tokens])
    return ours


@pytest.mark.parametrize(("heads", "width", "value_size"), [(3, 48, 32), (35, 576, 512)])
def test_latent_rows(backend, activations, dtype, heads, width, value_size):
    step = MIXED if heads < 16 else Step(((2, 50),))
    query = strided(step.tokens + 1, heads, width, dtype=activations)
    check_attention(backend, step, query, [step.source(width, dtype)], value_size=value_size)


@pytest.mark.parametrize("stored", [None, FP8], ids=["wide", "fp8"])
def test_selected_keys_and_values(backend, activations, dtype, stored):
    step = Step(((1, 300), (2, 9)))
    source = step.selected(step.source(64, stored or dtype, heads=2, value_size=32), 70)
    check_attention(backend, step, strided(step.tokens + 1, 6, 64, dtype=activations), [source])


@pytest.mark.parametrize(("ratio", "entries", "most"), [(4, 4, 20), (128, 1, 0)])
def test_a_window_and_pooled_entries(backend, activations, dtype, ratio, entries, most):
    step = Step(((1, 420), (2, 128), (2, 4)))
    pooled = step.source(64, dtype, entries=entries, ratio=ratio)
    sources = [step.source(64, dtype, window=30), step.selected(pooled, most) if most else pooled]
    query = strided(step.tokens + 1, 4, 64, dtype=activations)
    check_attention(backend, step, query, sources, sinks=torch.randn(4) + 3)


def test_a_nan_reaches_only_the_tokens_that_see_it(backend, activations, dtype):
    step = Step(((4, 19),))
    source = step.source(32, dtype)
    source.keys[source.page_table[0, 1], 0, 1, 3] = torch.nan
    out = check_attention(backend, step, strided(5, 2, 32, dtype=activations), [source])
    assert out[:2].isfinite().all() and out[2:].isnan().all()


@pytest.mark.parametrize(
    ("heads", "width", "ratio", "options"),
    [
        (64, 128, 1, {"top_k": 40}),
        (3, 256, 4, {"top_k": 9, "expand": True, "tail": True}),
        (20, 48, 4, {"top_k": 9}),
    ],
)
def test_selection(backend, activations, dtype, heads, width, ratio, options):
    step = Step(((1, 280), (0, 0), (2, 41 if ratio == 1 else 43), (1, 2)))
    stored = FP8 if heads == 20 else dtype
    query, weights, source = whole_numbers(
        step, heads, width, activations, stored, ratio=ratio, entries=16 // ratio
    )
    check_selection(backend, step, (query, None if heads == 3 else weights, source), **options)


def test_equal_scores_keep_the_earliest_entries_and_nan_comes_first(backend, activations, dtype):
    step = Step(((1, 30),))
    query, weights, source = whole_numbers(step, 2, 16, activations, dtype)
    source.keys[source.page_table[0, 1], 0, 4, 0] = torch.nan
    chosen = check_selection(backend, step, (query, 0 * weights, source), top_k=4)
    assert chosen.indices[0].tolist() == [0, 1, 2, 20]


@pytest.mark.extended
def test_a_gpu_scores_in_waves_within_its_scratch(gpu, monkeypatch):
    dtype = torch.bfloat16 if gpu.supports(torch.bfloat16) else torch.float32
    monkeypatch.setattr(sparse, "SCORE_BYTES", 2 * 4 * 8300)
    step = Step(((1, 8300), (2, 700)))
    inputs = whole_numbers(step, 2, 16, dtype, dtype)
    check_selection(gpu, step, inputs, top_k=600, max_length=8300)


def test_a_gpu_does_not_score_what_it_keeps_whole(gpu):
    dtype = torch.bfloat16 if gpu.supports(torch.bfloat16) else torch.float32
    step = Step(((2, 35),))
    inputs = whole_numbers(step, 2, 16, dtype, dtype, ratio=4, entries=4)
    check_selection(gpu, step, inputs, top_k=8, expand=True, tail=True, max_length=35)


def test_a_gpus_scratch_is_bounded_at_real_sizes(gpu, monkeypatch):
    calls = []
    monkeypatch.setattr(sparse._C, "select_entries", lambda *args: calls.append(args))
    source = ops.RowSource(torch.empty(1, 1, 16, 16), torch.empty(1, 12800, dtype=torch.int32))
    query, layout = torch.empty(8192, 1, 16, device=gpu.device), Step(((8192, 204800),)).layout
    ops.select_entries(query, None, source, *layout, top_k=4)
    assert calls[0][-1].shape[1] == 204800 and calls[0][-1].nbytes <= 128 << 20


def test_only_the_selected_rows_of_a_long_sequence_are_touched(backend, activations, dtype):
    """It has 2^20 tokens, of whose pages two exist."""
    step, table = Step(((1, 1 << 20),)), torch.full((1, 1 << 16), -1, dtype=torch.int32)
    table[0, [7, -1]] = ints([1, 0])
    selection = ops.Selection(ints([[112, 127, (1 << 20) - 1]]), ints([3]))
    source = ops.RowSource(torch.randn(2, 1, 16, 32).to(dtype), table, selection=selection)
    check_attention(backend, step, strided(1, 2, 32, dtype=activations), [source])


def on_one_thread_and_three(op, *args, **options):
    results = []
    for count in 1, 3:
        with harness.threads(count):
            results.append(op(*args, **options))
    return results


def test_shared_tokens_take_turns_in_the_threads_memory():
    step = Step(((9, 110),))
    arguments = torch.randn(9, 128, 576), [step.source(576, torch.bfloat16)], *step.layout
    assert torch.equal(
        *on_one_thread_and_three(ops.attend_rows, *arguments, scale=0.1, value_size=512)
    )


@pytest.mark.slow
def test_shared_tokens_scores_take_turns_too():
    source = ops.RowSource(torch.randn(2000, 1, 1024, 16), torch.arange(2000)[None].int())
    arguments = torch.randn(11, 1, 16), None, source, *Step(((11, 2000 << 10),)).layout
    one, three = on_one_thread_and_three(ops.select_entries, *arguments, top_k=50)
    assert torch.equal(one.indices, three.indices)


def alone(source, length, token):
    """The source and the layout of a step that has only one of the first sequence's tokens."""
    selection = source.selection and ops.Selection(*(x[token, None] for x in source.selection))
    source = replace(source, page_table=source.page_table[:1], selection=selection)
    return source, (ints([0, 1]), ints([length]))


@pytest.mark.parametrize("count", [1, 3])
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(cpu, count):
    step = Step(((8, 3200), (1, 60)))
    keys, latent = step.source(32, torch.bfloat16), step.source(48, torch.bfloat16)
    query, weights, heads = torch.randn(10, 20, 32), torch.randn(10, 20), torch.randn(10, 18, 48)
    options = {"scale": 0.3, "value_size": 32}
    with harness.threads(2):
        chosen = ops.select_entries(query, weights, keys, *step.layout, top_k=300)
        sources = latent, replace(latent, selection=chosen)
        outs = [ops.attend_rows(heads, [each], *step.layout, **options) for each in sources]
    with harness.threads(count):
        for t in 0, 7:
            source, layout = alone(keys, 3193 + t, t)
            own = ops.select_entries(query[t, None], weights[t, None], source, *layout, top_k=300)
            assert torch.equal(own.indices[0], chosen.indices[t])
            for each, out in zip(sources, outs, strict=True):
                source, layout = alone(each, 3193 + t, t)
                own = ops.attend_rows(heads[t, None], [source], *layout, **options)
                assert torch.equal(own[0], out[t])


def test_an_invariant_gpu_gives_a_token_the_same_bits_in_any_batch(gpu):
    dtype = torch.bfloat16 if gpu.supports(torch.bfloat16) else torch.float32
    step = Step(((6, 275),))
    latent, query = step.source(32, dtype), 4 * torch.randn(7, 4, 32).to(dtype)
    with invariance.batch_invariant():
        together = call(gpu, ops.attend_rows, query, [latent], *step.layout, scale=0.5)
        source, layout = alone(latent, 271, 1)
        own = call(gpu, ops.attend_rows, query[1:2], [source], *layout, scale=0.5)
    assert torch.equal(own[0], together[1])


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(cpu, seed):
    pick = random.Random(seed)
    lengths = [pick.randint(1, 260) for _ in range(pick.randint(1, 3))]
    step = Step(tuple((pick.randint(0, min(n, 4)), n) for n in lengths))
    heads, width, ratio = pick.randint(1, 40), 16 * pick.randint(1, 5), pick.choice([1, 2, 16])
    dtype = pick.choice([*harness.FLOATS, FP8, torch.float8_e5m2])
    inputs = whole_numbers(step, heads, width, torch.float32, dtype, ratio=ratio, entries=3)
    with harness.threads(pick.randint(1, 2)):
        options = {"top_k": pick.randint(1, 60), "expand": True, "tail": pick.random() < 0.5}
        chosen = check_selection(cpu, step, inputs, **options)
        source = replace(step.source(width, dtype), selection=chosen)
        check_attention(cpu, step, inputs[0], [source], value_size=16)


def test_a_cpu_refuses_what_is_out_of_bounds(cpu):
    step = Step(((1, 20),))
    source, query = step.source(16, torch.float32), torch.randn(1, 2, 16)
    for wrong, message in [
        ({"selection": ops.Selection(ints([[3, 20]]), ints([2]))}, "does not see"),
        ({"selection": ops.Selection(ints([[3, 4]]), ints([3]))}, "its row of indices"),
        ({"page_table": ints([[0, 9]])}, "outside the cache"),
        ({"page_table": ints([[0]])}, "fit its page table"),
        ({"window": 4, "selection": ops.Selection(ints([[3]]), ints([1]))}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.attend_rows(query, [replace(source, **wrong)], *step.layout, scale=1.0)
    for table, message in ([[0, 9]], "outside the cache"), ([[0]], "fit its page table"):
        wrong = replace(source, page_table=ints(table))
        with pytest.raises(ValueError, match=message):
            ops.select_entries(query, None, wrong, *step.layout, top_k=2)


def test_a_gpu_skips_what_is_out_of_bounds(gpu):
    dtype = torch.bfloat16 if gpu.supports(torch.bfloat16) else torch.float32
    step = Step(((1, 20),))
    source, query = step.source(16, dtype), torch.randn(1, 2, 16).to(dtype)
    source.page_table[0, 1] = 99
    wrong = replace(source, selection=ops.Selection(ints([[-1, 3, 5, 17, 20]]), ints([9])))
    right = replace(source, selection=ops.Selection(ints([[3, 5]]), ints([2])))
    out = call(gpu, ops.attend_rows, query, [wrong], *step.layout, scale=1.0)
    assert_close(out, reference.attend_rows(query, [right], *step.layout, scale=1.0))
