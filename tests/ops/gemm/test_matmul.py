from typing import get_args

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops import weights
from tests.ops.harness import FLOATS, assert_close, ints, strided


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 33), (200, 64), (83, 2051)])
def test_linear(cpu, stored, n, k):
    weight, bias = (torch.randn(k, n) / k**0.5).to(stored).T, torch.randn(n)
    packed = ops.pack_linear(weight, bias)
    assert packed.weight.dtype == stored
    for tokens in 0, 1, 2, 3, 4, 5, 6, 7, 13, 251:
        x = strided(tokens, k, pad=3)
        assert_close(ops.linear(x, packed), reference.linear(x, weight, bias))


@pytest.mark.parametrize("activation", get_args(ops.Activation))
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("biased", [False, True])
def test_fused_activation(cpu, activation, gated, biased):
    x, weight = torch.randn(9, 40), (torch.randn(2 * 87, 40) / 6).bfloat16()
    bias = torch.randn(len(weight)) if biased else None
    actual = ops.linear(x, ops.pack_linear(weight, bias, gated=gated), activation)
    assert_close(actual, reference.linear(x, weight, bias, activation, gated=gated))


@pytest.mark.parametrize("stored", FLOATS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(cpu, stored):
    x = torch.randn(260, 1100)
    packed = ops.pack_linear(torch.randn(300, 1100).to(stored), gated=True)
    whole = ops.linear(x, packed, "silu")
    before = torch.get_num_threads()
    try:
        for rows, threads in (1, 1), (2, 3), (3, 2), (5, 5), (11, 1), (250, 3):
            torch.set_num_threads(threads)
            assert torch.equal(ops.linear(x[7 : 7 + rows], packed, "silu"), whole[7 : 7 + rows])
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("stored", FLOATS)
def test_a_packed_matrix_is_also_an_embedding_table(cpu, stored):
    table, ids, out = torch.randn(4200, 37).to(stored), ints([0, 4199, 17]), torch.empty(3, 37)
    ops.embed(out, ops.pack_linear(table).weight, ids)
    assert torch.equal(out, table[ids].float())


@pytest.mark.parametrize("kind", ["dense", "int8", "w4-g128-act-order"])
def test_a_layer_given_the_tensors_of_another_answers_as_that_one(backend, kind):
    def make():
        weight = torch.randn(32, 256) if kind == "dense" else weights.KINDS[kind](32, 256)
        return ops.pack_linear(weight.to(backend.device), torch.randn(32).to(backend.device))

    packed, other, x = make(), make(), torch.randn(2, 256, device=backend.device)
    for target, source in zip(packed.tensors(), other.tensors(), strict=True):
        target.copy_(source)
    assert torch.equal(ops.linear(x, packed), ops.linear(x, other))
