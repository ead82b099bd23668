from itertools import accumulate

import pytest
import torch

from octavo import _C, ops
from octavo.ops import lora, reference
from tests import emulator
from tests.ops.harness import FLOATS, assert_close, ints, moved, strided

PARTS = 70, 5, 144
RANKS = [(16, 16, 16), (3, 0, 40), (0, 0, 0), (0, 1, 0), (8, 8, 8)]
"""By slot and part."""


def random_adapters(depth, dtype, parts=PARTS, ranks=RANKS):
    """Values that `dtype` holds exactly."""

    def matrix(rows, columns):
        return (torch.randn(rows, columns) / (2 * columns) ** 0.5).to(dtype).float()

    return [
        [(matrix(r, depth), matrix(n, r)) if r else None for n, r in zip(parts, each, strict=True)]
        for each in ranks
    ]


def bank_of(adapters, depth, dtype, device="cpu", lookup=False):
    bank = lora.AdapterBank.allocate(len(adapters), 41, depth, PARTS, dtype, device, lookup=lookup)
    for slot, pairs in enumerate(adapters):
        # Nothing may be left of the adapter that a slot held before.
        nans = [(torch.full((41, depth), torch.nan), torch.full((n, 41), torch.nan)) for n in PARTS]
        bank.write(slot, nans)
        bank.write(slot, pairs)
    return bank


def shuffled(counts, tokens, spare=0):
    """Segments with so many tokens in each slot, and `spare` entries that must not be read."""
    rows = torch.randperm(tokens)[: sum(counts)].tolist()
    return lora.Segments(ints(rows + [-7] * spare), ints([0, *accumulate(counts)]))


def adapt(out, x, bank, segments):
    low = (lora.lora_lookup if bank.lookup else lora.lora_shrink)(x, bank, segments)
    lora.lora_expand(out, low, bank, segments)
    return low


def check(backend, x, depth, dtype, stored, segments):
    adapters, lookup = random_adapters(depth, stored), not x.is_floating_point()
    bank = bank_of(adapters, depth, stored, backend.device, lookup)
    before = strided(len(x), sum(PARTS), dtype=dtype, pad=4)
    out, inputs, listed = moved((before, x, tuple(segments)), backend.device)
    low = backend.call(adapt, out, inputs, bank, lora.Segments(*listed)).cpu()

    exact = (reference.lora_lookup if lookup else reference.lora_shrink)(x, adapters, segments)
    written = ~exact.isnan()
    assert_close(low[:, : exact.shape[1]][written], exact[written])
    expected = moved(before, "cpu")
    reference.lora_expand(expected, exact, adapters, segments, PARTS)
    assert_close(out, expected)
    idle = expected == before
    assert torch.equal(out.cpu()[idle.all(1)], before[idle.all(1)])


def activations(backend, stored):
    return stored if ops.is_gpu(torch.device(backend.device)) else torch.float32


@pytest.mark.parametrize(
    ("depth", "counts", "tokens"),
    [(1, (1, 1, 1, 1, 1), 5), (77, (2, 19, 3, 5, 0), 33), (600, (7, 0, 0, 0, 4), 12)],
)
def test_shrink_and_expand(backend, dtype, depth, counts, tokens):
    x = strided(tokens, depth, dtype=activations(backend, dtype))
    check(backend, x, depth, x.dtype, dtype, shuffled(counts, tokens, spare=depth % 7))


def test_lookup(backend, dtype):
    ids, segments = ints([0, 50, 49, 1, 7, 7, 20, 33, 2]), shuffled((3, 3, 1, 1, 1), 9)
    check(backend, ids, 51, activations(backend, dtype), dtype, segments)


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_step_with_no_adapter(backend, tokens):
    x = torch.randn(tokens, 8).to(activations(backend, torch.float16))
    check(backend, x, 8, x.dtype, torch.float16, shuffled([0] * 5, tokens, spare=9))


@pytest.mark.parametrize("stored", FLOATS)
def test_16_bit_activations_without_tensor_cores(stored):
    with emulator.SM_75.selected() as gpu:
        x = strided(20, 40, dtype=torch.float16, pad=3)
        check(gpu, x, 40, x.dtype, stored, shuffled((9, 8, 0, 1, 1), 20))


@pytest.mark.parametrize("stored", FLOATS)
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(cpu, stored):
    bank = bank_of(random_adapters(91, stored), 91, stored)
    x, base = torch.randn(80, 91), torch.randn(80, sum(PARTS))
    slots, whole = torch.randint(-1, 5, (80,)), base.clone()

    def segments(owners):
        starts = (owners < torch.arange(6)[:, None]).sum(1)
        return lora.Segments(owners.argsort().int(), starts.int())

    adapt(whole, x, bank, segments(slots))
    before = torch.get_num_threads()
    try:
        for count, threads in (1, 1), (2, 3), (9, 2), (25, 7), (70, 3):
            torch.set_num_threads(threads)
            rows = torch.randperm(80)[:count]
            out = base[rows]
            adapt(out, x[rows], bank, segments(slots[rows]))
            assert torch.equal(out, whole[rows])
    finally:
        torch.set_num_threads(before)


def test_a_recording_follows_new_segments_and_new_adapters():
    adapters = random_adapters(24, torch.float32)
    bank = lora.AdapterBank.allocate(5, 40, 24, PARTS, torch.float32)
    x, out, segments = torch.randn(9, 24), torch.zeros(9, sum(PARTS)), shuffled([0] * 5, 9, 4)
    recording = _C.Recording()
    recording.start()
    low = adapt(out, x, bank, segments)
    recording.stop()
    bank.write(1, adapters[1])
    for target, source in zip(segments, shuffled((0, 4, 0, 0, 0), 6), strict=True):
        target.copy_(source)
    recording.replay(6)
    expected = torch.zeros_like(out)
    low = reference.lora_shrink(x, adapters, segments)
    reference.lora_expand(expected, low, adapters, segments, PARTS)
    assert expected.any()
    assert_close(out, expected)


def test_a_gpu_skips_what_is_out_of_bounds(gpu):
    bank = bank_of(random_adapters(8, torch.float16), 8, torch.float16, gpu.device)
    x, out = (torch.ones(2, n, dtype=torch.float16, device=gpu.device) for n in (8, sum(PARTS)))
    far = ints([2, -(2**31)]), ints([-5, 2**31 - 1, 0, 1, -(2**31), 9])
    adapt(out, x, bank, lora.Segments(*moved(far, gpu.device)))
    bank.table[0] += 2**30
    adapt(out, x, bank, lora.Segments(*moved(tuple(shuffled((2, 0, 0, 0, 0), 2)), gpu.device)))
    assert (out == 1).all()


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_activating_afterwards_gives_the_bits_of_a_gated_layer(cpu, activation):
    """So a token with no adapter gets the base model's answer."""
    x, weight, bias = torch.randn(7, 50), torch.randn(2 * 43, 50).bfloat16(), torch.randn(2 * 43)
    fused = ops.linear(x, ops.pack_linear(weight, bias, gated=True), activation)
    product = ops.linear(x, ops.pack_linear(weight, bias))
    assert torch.equal(ops.activate(product, activation, gated=True), fused)


def test_the_size_of_a_bank_is_known_beforehand():
    bank = lora.AdapterBank.allocate(3, 7, 33, PARTS, torch.float16)
    expected = bank.a.nbytes + bank.b.nbytes + bank.table.nbytes
    assert lora.AdapterBank.bytes_of(3, 7, 33, PARTS, torch.float16) == expected


def test_bad_adapters_are_named():
    bank, r = lora.AdapterBank.allocate(2, 4, 8, [6], torch.float32), torch.rand
    for slot, pairs, message in [
        (2, [None], "slot must be from 0 to 1, not 2"),
        (0, [None, None], "each of 1 parts"),
        (0, [(r(5, 8), r(6, 5))], "rank must be from 1 to 4, not 5"),
        (0, [(r(2, 8), r(6, 3))], r"needs A \[rank, 8\] and B \[6, rank\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            bank.write(slot, pairs)
    with pytest.raises(ValueError, match=r"x must have shape \[\*, 8\]"):
        lora.lora_shrink(r(1, 7), bank, shuffled((0, 0), 1))
    with pytest.raises(ValueError, match="use lora_shrink"):
        lora.lora_lookup(ints([0]), bank, shuffled((0, 0), 1))
