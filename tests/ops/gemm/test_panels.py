"""Packing for a CPU, against the layouts as `csrc/core/layer_ops.h` states them."""

import pytest
import torch
from torch.nn.functional import pad

from octavo import ops
from octavo.ops.gemm.matmul import pack_fused
from octavo.ops.runtime.native import _C
from tests.ops import weights
from tests.ops.harness import FLOATS


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("halves", [1, 2])
def test_floats_of_any_shape_and_strides(cpu, dtype, halves):
    run = 2 if dtype == torch.bfloat16 else 1
    for rows, depth in (2, 1), (32, 64), (38, 71), (100, 130):
        wide, tall = torch.randn(rows, depth + 3).to(dtype), torch.randn(depth, rows).to(dtype)
        for matrix in wide[:, :depth].contiguous(), wide[:, 1 : depth + 1], tall.T:
            parts = pad(
                matrix.unflatten(0, (halves, -1)), (0, -depth % run, 0, -rows // halves % 16)
            )
            by_axis = parts.unflatten(2, (-1, run)).unflatten(1, (-1, 16))
            packed = ops.pack_linear(matrix, gated=halves == 2).weight
            assert torch.equal(packed.flatten(), by_axis.permute(1, 0, 3, 2, 4).flatten())


@pytest.mark.parametrize(
    ("sizes", "gated"),
    [((32, 16, 5), False), ((20, 16), False), ((21, 21), True), ((16, 48), True), ((6,), True)],
)
@pytest.mark.parametrize("last", [torch.bfloat16, torch.float32])
def test_parts_are_packed_as_their_concatenation(sizes, gated, last):
    parts = [torch.randn(size, 45).bfloat16() for size in sizes]
    parts[-1], bias = parts[-1].to(last), torch.randn(sum(sizes))
    ours = pack_fused(parts, bias, gated=gated)
    expected = ops.pack_linear(torch.cat(parts), bias, gated=gated)
    assert (ours.in_features, ours.out_features) == (expected.in_features, expected.out_features)
    assert all(map(torch.equal, ours.tensors(), expected.tensors()))


@pytest.mark.parametrize("kind", ["int8", "fp8", "fp8-blocks", "w4-g32", "w8-g64-zeros"])
def test_codes_and_scales_are_read_back_exactly(cpu, kind):
    for rows, depth in (3, 20), (37, 300), (64, 1024):
        weight = weights.KINDS[kind](rows, depth)
        out = torch.empty(rows, depth)
        ops.embed(out, ops.pack_linear(weight), torch.arange(rows, dtype=torch.int32))
        assert torch.equal(out, weight.dequantize())


def test_a_target_of_the_wrong_size_is_refused():
    x, loading = torch.zeros(17, 64), _C.loading
    with pytest.raises(ValueError, match="out must have shape"):
        loading.pack_floats(torch.zeros(1, 64, 16), x)
    with pytest.raises(ValueError, match="out must have shape"):
        loading.pack_floats(torch.zeros(2, 63, 16), x)
    with pytest.raises(ValueError, match="values must have shape"):
        loading.round_rotated(torch.zeros(17, 32).char(), torch.zeros(17, 1), x)
    scaling = torch.ones(17, 1), torch.zeros(17, 1).byte(), torch.tensor([1])
    with pytest.raises((ValueError, IndexError), match="a group has no scale"):
        out = torch.zeros(2, 1, 68 * 16).byte()
        loading.pack_codes(out, x.byte(), *scaling, _C.Encoding.int8, False)
