from itertools import pairwise

import pytest
import torch

from octavo import ops
from tests.ops import weights


@pytest.mark.parametrize("make", weights.KINDS.values(), ids=weights.KINDS)
def test_slicing_and_joining_commute_with_dequantising(make):
    weight, rows = make(10, 300), torch.randperm(10)
    dense = weight.dequantize()
    assert torch.equal(weight[rows].dequantize(), dense[rows])
    assert torch.equal(ops.concatenate([weight[:3], weight[3:]]).dequantize(), dense)
    for start, stop in (0, 128), (128, 300), (130, 140):
        assert torch.equal(weight.columns(start, stop).dequantize(), dense[:, start:stop])


def test_columns_do_not_split_across_a_group():
    with pytest.raises(ValueError, match="groups of 32 columns at column 16"):
        weights.grouped(4, 64).columns(16, 64)


def test_only_weights_that_are_quantised_alike_are_joined():
    shuffled = [weights.grouped(4, 64, act_order=True) for _ in range(2)]
    kinds = [make(4, 300) for make in weights.KINDS.values()]
    for unlike in shuffled, [kinds[0], torch.ones(4, 300)], *pairwise(kinds):
        assert not ops.can_concatenate(unlike)


def test_unlike_weights_are_joined_as_a_mixed_one():
    parts = [weights.blocks("Q5_K", 6, 512), torch.randn(3, 512), weights.blocks("Q4_K", 5, 512)]
    mixed, dense = ops.concatenate(parts), torch.cat([ops.dequantize(part) for part in parts])
    assert torch.equal(mixed.dequantize(), dense)
    rows = torch.tensor([12, 10, 1, 7])
    assert torch.equal(mixed[rows].columns(100, 400).dequantize(), dense[rows, 100:400])
    assert ops.concatenate([mixed[:2], mixed[4:6]]).type == "Q5_K"


def test_joined_static_scales_cover_every_part():
    def joined(*inputs):
        return ops.concatenate([weights.int8(2, 8, ops.InputScaling(*i)) for i in inputs]).inputs

    assert joined([0.5], [2.0]) == ops.InputScaling(2.0)
    assert joined([0.5], [None]) == ops.InputScaling()
    # From 0 to 255, and from -510 to 0.
    assert joined([1.0, -128, False], [2.0, 127, False]) == ops.InputScaling(3.0, 42, False)
