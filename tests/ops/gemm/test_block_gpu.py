"""Block weights on a GPU, against products with what `gguf` dequantises."""

import pytest
import torch

from octavo import ops
from tests.ops import weights
from tests.ops.gemm.test_weight_only import check, multiply
from tests.ops.harness import assert_close, ints, strided

types = pytest.mark.parametrize("type", ops.BLOCK_TYPES)


@types
def test_every_type(gpu, type):
    check(
        gpu, strided(3, 512, dtype=torch.bfloat16), weights.blocks(type, 21, 512), torch.randn(21)
    )


@types
def test_a_table_gives_its_rows_exactly(gpu, type):
    table, ids = weights.blocks(type, 37, 512), ints([0, 36, 17])
    packed, out = ops.pack_linear(table.to(gpu.device)), torch.empty(3, 512, device=gpu.device)
    gpu.call(ops.embed, out, packed, ids.to(gpu.device))
    assert_close(out, table.dequantize()[ids])
    assert packed.weight.slabs.nbytes <= 1.06 * 48 * table.values.shape[1]


def test_a_table_scales_and_adds(gpu):
    table, ids, before = weights.blocks("Q8_0", 9, 96), ints([8, 3]), torch.randn(2, 96)
    packed, out = ops.pack_linear(table.to(gpu.device)), before.to(gpu.device, copy=True)
    gpu.call(ops.embed, out, packed, ids.to(gpu.device), scale=3.0, accumulate=True)
    assert_close(out, before + 3 * table.dequantize()[ids])


@pytest.mark.parametrize(
    ("dtype", "tokens", "n", "k"),
    [
        (torch.float16, 1, 150, 1568),  # K is split over blocks.
        (torch.bfloat16, 19, 140, 96),
        (torch.float16, 70, 20, 160),
        (torch.float32, 11, 20, 160),
        (torch.float16, 2, 20, 36),
        (torch.float16, 513, 150, 96),  # It is unpacked.
        (torch.float16, 0, 16, 64),
    ],
)
@pytest.mark.parametrize("gated", [False, True])
def test_sizes(gpu, dtype, tokens, n, k, gated):
    x = (torch.randn(tokens, k) / 3).to(dtype)
    check(gpu, x, weights.blocks("Q5_1", n, k), torch.randn(n) / 3, "silu", gated)


def test_columns_that_are_cut_or_reordered(gpu):
    whole = weights.blocks("Q4_K", 16, 768)
    for weight in whole.columns(77, 600), whole.take_columns(torch.randperm(768)):
        check(gpu, torch.randn(2, weight.shape[1]).half(), weight)


def test_row_factors_too_small_for_float16(gpu):
    weight = ops.BlockWeight.random("NVFP4", 16, 128, 1e-7)
    x = (torch.randn(2, 128) * 1e4).half()
    torch.testing.assert_close(
        multiply(gpu, x, weight).float(), x.float() @ weight.dequantize().T, rtol=2e-3, atol=2e-5
    )
