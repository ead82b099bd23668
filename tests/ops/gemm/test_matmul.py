from typing import get_args

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops import weights
from tests.ops.harness import BFLOAT_LEVELS, FLOATS, assert_close, ints, strided, threads


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 33), (200, 64), (83, 2051)])
def test_linear(cpu, stored, n, k):
    weight, bias = (torch.randn(k, n) / k**0.5).to(stored).T, torch.randn(n)
    packed = ops.pack_linear(weight, bias)
    assert packed.weight.dtype == stored
    for tokens in 0, 1, 2, 3, 4, 5, 6, 7, 13, 251:
        x = strided(tokens, k, pad=3)
        assert_close(ops.linear(x, packed), reference.linear(x, weight, bias))


@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 33), (200, 64), (83, 2051), (40, 1086)])
def test_a_layer_that_may_round_its_inputs(cpu, n, k):
    weight, bias = (torch.randn(n, k) / k**0.5).bfloat16(), torch.randn(n)
    packed = ops.pack_linear(weight, bias).rounding_inputs()
    for tokens in 0, 1, 2, 3, 4, 5, 6, 7, 15, 16, 17, 33, 48, 151:
        x = strided(tokens, k, pad=3)
        rounded = x.bfloat16().float() if cpu.level in BFLOAT_LEVELS else x
        assert_close(ops.linear(x, packed), reference.linear(rounded, weight, bias))


def test_a_weight_that_is_not_finite_reaches_only_its_own_output(cpu):
    weight = torch.randn(48, 40).bfloat16()
    weight[16:32] = torch.nan  # In memory, these follow the end of the first outputs' weights.
    out = ops.linear(torch.randn(20, 40), ops.pack_linear(weight).rounding_inputs())
    assert out.isnan().eq(weight[:, 0].isnan()).all()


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
    x[6] = torch.nan
    packed = ops.pack_linear(torch.randn(140, 1100).to(stored), gated=True).rounding_inputs()
    whole = ops.linear(x, packed, "silu")
    for rows, count in (1, 1), (2, 3), (3, 2), (5, 5), (11, 1), (19, 4), (250, 3), (150, 9):
        with threads(count):
            assert torch.equal(ops.linear(x[7 : 7 + rows], packed, "silu"), whole[7 : 7 + rows])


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
