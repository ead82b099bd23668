import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops import weights
from tests.ops.harness import assert_close, ints, strided, threads

kinds = pytest.mark.parametrize("make", weights.KINDS.values(), ids=weights.KINDS)


def rounding_bound(x, weight):
    """Five deviations of what rounding inputs, at this level's width, adds to each output."""
    is_nibbles = getattr(weight, "bits", 8) == 4 and ops.cpu_level() != "portable"
    narrow = is_nibbles or ops.cpu_level() not in ("portable", "avx2", "avx512")
    step = x.abs().amax(1, keepdim=True) / (127 if narrow else 32767)
    return 5 * step / 12**0.5 * weight.dequantize().norm(dim=1) + 1e-4


@kinds
@pytest.mark.parametrize(("n", "k"), [(1, 1), (17, 33), (80, 576), (35, 4500)])
def test_linear(cpu, make, n, k):
    weight, bias = make(n, k), torch.randn(n)
    packed = ops.pack_linear(weight, bias)
    for tokens in 0, 1, 2, 3, 4, 5, 6, 13:
        x = strided(tokens, k, pad=3)
        error = ops.linear(x, packed) - reference.linear(x, weight, bias)
        assert (error.abs() <= rounding_bound(x, weight)).all()


@kinds
def test_inputs_that_need_no_rounding_give_the_exact_product(cpu, make):
    x, weight = torch.randint(-1, 2, (7, 300)).float(), make(2 * 41, 300)
    actual = ops.linear(x, ops.pack_linear(weight, gated=True), "silu")
    assert_close(actual, reference.linear(x, weight, None, "silu", gated=True))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_codes_and_inputs_do_not_overflow(cpu, bits):
    codes, zeros = torch.full((1, 1024), 2**bits - 1).byte(), torch.zeros(1, 1).byte()
    weight = ops.GroupedWeight(codes, torch.ones(1, 1), 1024, bits, zeros)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 1024)
    assert_close(ops.linear(x, ops.pack_linear(weight)), reference.linear(x, weight))


@pytest.mark.parametrize("make", weights.CPU_KINDS.values(), ids=weights.CPU_KINDS)
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(cpu, make):
    x, packed = torch.randn(150, 2200), ops.pack_linear(make(140, 2200), gated=True)
    x[0, 5], x[1] = torch.nan, 0
    whole = ops.linear(x, packed, "silu")
    assert whole[0].isnan().all() and not whole[1].any()
    for rows, count in (1, 1), (2, 3), (3, 2), (5, 1), (11, 3), (19, 4):
        with threads(count):
            assert torch.equal(ops.linear(x[7 : 7 + rows], packed, "silu"), whole[7 : 7 + rows])


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8.2), ("fp8", 8.2), ("w4-g32", 5)])
def test_weights_stay_narrow(kind, bits):
    assert ops.pack_linear(weights.KINDS[kind](64, 576)).weight.nbytes * 8 <= 64 * 576 * bits


@pytest.mark.parametrize("kind", weights.CPU_KINDS)
def test_a_quantised_matrix_is_also_an_embedding_table(cpu, kind):
    table, ids, out = weights.CPU_KINDS[kind](50, 300), ints([0, 49, 17]), torch.empty(3, 300)
    packed = ops.pack_linear(table)
    with pytest.raises(ValueError, match="pass all that pack_linear returned"):
        ops.embed(out, packed.weight, ids)  # Bytes do not say how they are encoded.
    if packed.order is None:
        ops.embed(out, packed, ids)
        exactly = {} if kind == "rotated" else {"atol": 0, "rtol": 0}
        torch.testing.assert_close(out, table.dequantize()[ids], **exactly)
    else:
        with pytest.raises(ValueError, match="reordered"):
            ops.embed(out, packed, ids)
