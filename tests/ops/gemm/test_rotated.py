import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.quant.rotated import RotatedWeight
from octavo.weights.rounding import Scheme, quantize
from tests.ops import weights
from tests.ops.harness import assert_close

SYLVESTER = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)])


def relative_error(actual, exact):
    return (actual - exact).norm() / exact.norm()


def test_the_matrix_is_the_stored_one_times_sylvesters():
    stored = weights.int8(5, 96)
    weight = RotatedWeight(stored.values, stored.scales, 96, width=70, first=9)
    expected = stored.dequantize() @ torch.block_diag(*[SYLVESTER] * 3)
    assert_close(weight.dequantize(), expected[:, 9:79])


@pytest.mark.parametrize(("start", "stop"), [(0, 300), (0, 45), (64, 128), (70, 75), (31, 300)])
def test_any_columns_give_the_exact_product_of_inputs_that_need_no_rounding(cpu, start, stop):
    whole = weights.rotated(2 * 41, 300)
    weight = whole.columns(start, stop)
    assert torch.equal(weight.dequantize(), whole.dequantize()[:, start:stop])
    x = torch.eye(stop - start)  # Each row rotates to plus and minus one.
    actual = ops.linear(x, ops.pack_linear(weight, gated=True), "silu")
    assert_close(actual, reference.linear(x, weight, None, "silu", gated=True))


@pytest.mark.parametrize(("n", "k"), [(17, 33), (80, 576), (35, 4500)])
def test_outliers_in_weights_and_inputs_cost_little(cpu, n, k):
    matrix, x = torch.randn(n, k), torch.randn(13, k)
    matrix[:, 3::100] *= 30
    x[:, 7::100] *= 30
    plain, rotated = (
        relative_error(ops.linear(x, ops.pack_linear(quantize(matrix, Scheme(kind)))), x @ matrix.T)
        for kind in ("int8", "rotated")
    )
    assert rotated < plain / 2


def test_a_row_rounds_alike_in_any_matrix():
    matrix = torch.randn(200, 100)
    whole = quantize(matrix, Scheme("rotated"))
    assert relative_error(whole.dequantize(), matrix) < 0.008
    for rows in slice(0, 1), slice(50, 93):
        assert torch.equal(quantize(matrix[rows], Scheme("rotated")).values, whole.values[rows])
