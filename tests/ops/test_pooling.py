"""Pooling groups of tokens into cached entries."""

import random

import pytest
import torch

from octavo import ops
from tests.ops.harness import GPU_BACKENDS, assert_close, compare, ints, moved, strided, threads

KINDS = {
    "overlapping": {"gated": True, "overlap": True, "interleaved": True, "trailing": True},
    "gated": {"gated": True, "plain": True},
    "mean": {"step_angles": True},
}


class Sequences:
    """Random inputs for whole sequences, and the op's arguments for any step of them."""

    def __init__(self, lengths, width, ratio, dtype, activations, gated=False, plain=False, **how):
        self.page_size = size = max(ratio, 16)
        channels, columns = width * (1 + how.get("overlap", 0)), -(-max(lengths) // size)
        pages = len(lengths) * columns
        self.inputs = torch.randn(len(lengths), max(lengths), 2 * channels).to(activations)
        self.angles = torch.randn(max(lengths), 12)
        self.tables = [torch.randperm(pages).view(-1, columns).int() for _ in range(2)]
        # What is stale may be anything.
        self.pending = torch.full((pages, 1, size, 2 * channels + 16), torch.nan, dtype=dtype)
        self.entries = strided(pages, 1, size // ratio, width, dtype=dtype).fill_(torch.nan)
        self.gated, self.plain, self.options = gated, plain, how
        if gated:
            self.options["position_bias"] = torch.randn(ratio, channels)
        if not plain:
            self.options["norm_weight"] = torch.randn(width)

    def step(self, spans, padding=0):
        """`spans` has a range of positions for each sequence."""
        owners = torch.tensor([s for s, span in enumerate(spans) for _ in span] + [0] * padding)
        at = torch.tensor([p for span in spans for p in span] + [0] * padding)
        size = self.page_size
        slots = [(table[owners, at // size] * size + at % size).int() for table in self.tables]
        for each in slots:
            each[len(at) - padding :] = -1
        values, gates = self.inputs[owners, at].chunk(2, 1)
        starts = torch.tensor([0, *map(len, spans)]).cumsum(0).int()
        caches = self.pending, self.entries, at.int(), *slots, self.tables[0], starts
        angles = self.angles[at] if "step_angles" in self.options else self.angles
        rotation = {} if self.plain else {"cos_sin": angles}
        return (values, gates if self.gated else None, *caches), self.options | rotation

    def run(self, backend, spans):
        args, kwargs = moved(self.step(spans), backend.device)
        backend.call(ops.pool_groups, *args, **kwargs)
        self.pending, self.entries = args[2].cpu(), args[3].cpu()

    def entries_of(self, sequence):
        return self.entries[self.tables[1][sequence], 0].flatten(0, 1)


@pytest.mark.parametrize(
    ("kind", "width", "ratio"),
    [("overlapping", 48, 4), ("overlapping", 16, 16), ("gated", 80, 32), ("mean", 32, 4)],
)
def test_pool_groups(backend, dtype, activations, kind, width, ratio):
    sequences = Sequences([35, 1, 1, 36], width, ratio, dtype, activations, **KINDS[kind])
    sequences.run(backend, [range(14), range(0), range(0), range(31)])
    args, kwargs = sequences.step([range(14, 35), range(0), range(1), range(31, 32)], padding=2)
    compare(backend, "pool_groups", *args, **kwargs)


@pytest.mark.extended
def test_entries_are_those_of_transformers(backend):
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import compress_kv

    how = {"gated": True, "overlap": True, "plain": True}
    sequences = Sequences([22], 32, 4, torch.float32, torch.float32, **how)
    sequences.run(backend, [range(22)])
    bias, counts = sequences.options["position_bias"], torch.arange(23)[None]
    expected, *_ = compress_kv(*sequences.inputs.chunk(2, 2), bias, counts, overlap_groups=1)
    assert_close(sequences.entries_of(0)[:5], expected[0, :5])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("drafts", [0, 5])
def test_entries_have_the_same_bits_in_any_steps_and_after_rejected_drafts(backend, kind, drafts):
    cuts = random.Random(f"{kind} {drafts}").sample(range(1, 36), 8)
    activations = torch.bfloat16 if backend in GPU_BACKENDS else torch.float32
    sequences = Sequences([41], 16, 4, torch.bfloat16, activations, **KINDS[kind])
    empty, right = (sequences.pending, sequences.entries), sequences.inputs
    sequences.run(backend, [range(36)])
    expected = sequences.entries_of(0)[:9]
    sequences.pending, sequences.entries = empty
    ends = [*sorted(cuts), 36]
    for start, end in zip([0, *ends], ends, strict=False):
        sequences.inputs = torch.cat([right[:, :end], -right[:, end:]], dim=1)
        with threads(1 + end % 2):
            sequences.run(backend, [range(start, end + drafts)])
    assert torch.equal(sequences.entries_of(0)[:9], expected)


@pytest.mark.parametrize("fp8", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_entries_are_the_others_rounded_and_saturated(backend, fp8):
    sequences = Sequences([32], 32, 4, torch.float32, torch.float32, **KINDS["overlapping"])
    sequences.options["norm_weight"][0] = 1e7
    sequences.run(backend, [range(32)])
    exact, largest = sequences.entries, torch.finfo(fp8).max
    sequences.entries = torch.zeros(exact.shape, dtype=fp8)
    sequences.run(backend, [range(32)])
    assert exact.abs().max() > largest
    assert torch.equal(sequences.entries.float(), exact.clamp(-largest, largest).to(fp8).float())


def test_a_float16_cache_saturates(cpu):
    sequences = Sequences([4], 16, 4, torch.float16, torch.float32, plain=True)
    sequences.inputs.fill_(1e9)
    sequences.run(cpu, [range(4)])
    assert (sequences.entries_of(0)[0] == 65504).all()


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (4, [1 << 20], "outside the cos_sin table"),
        (5, [32], "outside the pending inputs"),
        (6, [32], "outside the entries"),
        (7, [[2, 0]], "names a page outside the cache"),
        (7, [[-1, 0]], "names a page outside the cache"),
    ],
)
def test_indices_are_checked(cpu, position, value, message):
    sequences = Sequences([20], 16, 4, torch.float32, torch.float32, **KINDS["overlapping"])
    args, kwargs = sequences.step([range(19, 20)])
    args = [*args[:position], ints(value), *args[position + 1 :]]
    if position == 4:
        args[5] = ints([7])
    with pytest.raises(ValueError, match=message):
        ops.pool_groups(*args, **kwargs)
