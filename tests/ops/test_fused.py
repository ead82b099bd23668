"""A fused pair of ops gives the bits of its two halves, in one launch."""

import pytest
import torch

from octavo import ops
from octavo.ops.checks.compare import tensors_of
from octavo.ops.runtime import fallbacks
from tests.ops.harness import moved, strided

FORMATS = [ops.InputFormat(torch.int8), ops.InputFormat(torch.float8_e4m3fn, by_block=True)]


@pytest.fixture
def dtype(gpu):
    return torch.bfloat16 if gpu.supports(torch.bfloat16) else torch.float32


def assert_same_apart(gpu, kernel, op, *arguments):
    """`op` takes tensors, and returns all that it computes."""
    fused = gpu.call(op, *moved(arguments, gpu.device))
    fallbacks.withdraw(kernel)
    try:
        apart = gpu.call(op, *moved(arguments, gpu.device))
    finally:
        fallbacks.restore()
    for ours, theirs in zip(tensors_of(fused), tensors_of(apart), strict=True):
        assert torch.equal(ours.float(), theirs.float())


@pytest.mark.parametrize("into", [None, *FORMATS], ids=["floats", "int8", "fp8-block"])
@pytest.mark.parametrize("width", [128, 8320])
def test_sandwich_norm(gpu, dtype, width, into):
    def op(residual, branch, weights):
        inner = ops.NormWeights(weights[0], weights[1], 1e-3, center=True)
        outer = ops.NormWeights(weights[2], None, 1e-5)
        out = ops.sandwich_norm(residual, branch.clone(), inner, outer, 0.5, into)
        ops.add_normed(residual, branch, outer)
        return out, residual

    rows = (strided(2, width, dtype=dtype) for _ in "rb")
    assert_same_apart(gpu, "sandwich_norm", op, *rows, torch.randn(3, width))


@pytest.mark.parametrize("into", FORMATS, ids=["int8", "fp8-block"])
@pytest.mark.parametrize(
    ("groups", "size", "normed"), [(1, 640, False), (16, 24, True), (2, 384, True)]
)
def test_gate_and_quantize(gpu, dtype, groups, size, normed, into):
    def op(x, gate, weight):
        return ops.gate_rows(x, gate, "silu", weight, 1e-5, gate_first=size > 256, into=into)

    rows = (strided(2, groups, size, dtype=dtype) for _ in "xg")
    assert_same_apart(gpu, "gate_and_quantize", op, *rows, torch.randn(size) if normed else None)
