"""Products with block weights, against float64 products with what `gguf` dequantises."""

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops import weights
from tests.ops.harness import assert_close, ints, strided, threads

types = pytest.mark.parametrize("type", ops.BLOCK_TYPES)


def exact(x, weight):
    return x.double() @ weight.dequantize().double().T


@types
def test_float32_products_are_exact(cpu, type):
    weight, bias = weights.blocks(type, 85, 768), torch.randn(85)
    packed = ops.pack_linear(weight, bias)
    for tokens in 0, 1, 2, 5, 13:
        x = strided(tokens, 768, pad=3)
        error = ops.linear(x, packed) - exact(x, weight) - bias
        assert (error.abs() < 2e-5).all()


@types
def test_integer_products_lose_only_the_inputs_rounding(cpu, type):
    weight = weights.blocks(type, 85, 1280)
    packed = ops.pack_linear(weight).rounding_inputs()
    for tokens in 1, 2, 3, 4, 5, 6, 13:
        x = torch.randint(-1, 2, (tokens, 1280)).float()  # No width rounds these.
        assert ((ops.linear(x, packed) - exact(x, weight)).abs() < 2e-5).all()
    # An outlier must cost only its own group's precision.
    x = torch.randn(7, 1280)
    x[:, 40] = 3000
    steps = x.abs().unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1) / 127
    deviation = (steps.square() @ weight.dequantize().square().T / 12).sqrt()
    assert ((ops.linear(x, packed) - exact(x, weight)).abs() < 5 * deviation).all()


@types
def test_the_largest_codes_and_inputs_do_not_overflow(cpu, type):
    size = ops.BLOCK_TYPES[type][1]
    data = torch.tensor([0x00, 0x77, 0x80, 0xFF], dtype=torch.uint8)[:, None].repeat(1, size)
    for first, count in SCALE_BYTES.get(type, [(0, 2)]):
        data[:, first : first + count] = 0x7A if type == "MXFP4" else 0x3C
    weight = ops.BlockWeight.from_gguf(data, type)
    packed = ops.pack_linear(weight).rounding_inputs()
    for signs in [1], [-1, 1, -1]:
        x = torch.tensor(signs).float()[:, None].repeat(1, weight.shape[1])
        torch.testing.assert_close(ops.linear(x, packed), exact(x, weight).float(), **CLOSE)


CLOSE = {"rtol": 1e-5, "atol": 1e-3}
SCALE_BYTES = {name: [(0, 4)] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K", "NVFP4")}
SCALE_BYTES |= {"Q2_K": [(80, 4)], "Q3_K": [(108, 2)], "Q6_K": [(208, 2)], "MXFP4": [(0, 1)]}
SCALE_BYTES |= {"TQ1_0": [(52, 2)], "TQ2_0": [(64, 2)], "IQ1_M": [(48, 8)]}


@pytest.mark.parametrize("rounds", [False, True])
@pytest.mark.parametrize("type", ["Q8_0", "Q5_0", "Q5_K", "Q6_K", "Q2_K", "NVFP4", "IQ2_S"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(cpu, type, rounds):
    x, packed = torch.randn(150, 1280), ops.pack_linear(weights.blocks(type, 140, 1280), gated=True)
    packed = packed.rounding_inputs() if rounds else packed
    x[0, 5], x[1] = torch.nan, 0
    whole = ops.linear(x, packed, "silu")
    assert whole[0].isnan().all() and not whole[1].any()
    for rows, count in (1, 1), (2, 3), (3, 2), (4, 1), (5, 1), (11, 3), (19, 4):
        with threads(count):
            assert torch.equal(ops.linear(x[7 : 7 + rows], packed, "silu"), whole[7 : 7 + rows])


@pytest.mark.parametrize("type", ["Q4_K", "MXFP4"])
def test_columns_that_are_cut_or_reordered(cpu, type):
    whole = weights.blocks(type, 2 * 21, 1024)
    for weight in whole.columns(0, 300), whole.columns(77, 900), whole.take_columns(TILED):
        x = torch.randint(-1, 2, (4, weight.shape[1])).float()
        packed = ops.pack_linear(weight, gated=True)
        expected = reference.linear(x, weight, None, "silu", gated=True)
        for each in packed, packed.rounding_inputs():
            torch.testing.assert_close(ops.linear(x, each, "silu"), expected, atol=1e-3, rtol=1e-4)


TILED = torch.arange(1024).view(2, 4, 128).transpose(0, 1).flatten()


@pytest.mark.parametrize("kind", ["Q4_K", "dense"])
def test_more_panels_than_are_streamed_at_once(cpu, kind):
    n = 2 * 16 * 135
    weight = torch.randn(n, 256) if kind == "dense" else weights.blocks(kind, n, 256)
    x, packed = torch.randn(5, 256), ops.pack_linear(weight, torch.randn(n), gated=True)
    packed = packed.rounding_inputs()
    with threads(1):
        whole = ops.linear(x, packed, "silu")
        for rows in 1, 2, 4:
            assert torch.equal(ops.linear(x[:rows], packed, "silu"), whole[:rows])


@types
def test_a_table_gives_its_rows_exactly(cpu, type):
    table, ids, out = weights.blocks(type, 50, 512), ints([0, 49, 17]), torch.empty(3, 512)
    ops.embed(out, ops.pack_linear(table).rounding_inputs(), ids)
    assert torch.equal(out, table.dequantize()[ids])


@types
def test_panels_are_hardly_larger_than_the_file(type):
    weight = weights.blocks(type, 32, 2048)
    assert ops.pack_linear(weight).weight.nbytes <= 1.05 * weight.values.nbytes


@pytest.mark.parametrize("gated", [False, True])
def test_parts_of_different_types(backend, gated):
    dtype = torch.float16 if ops.is_gpu(torch.device(backend.device)) else torch.float32
    parts = [weights.blocks(type, 20, 256) for type in ("Q4_K", "Q4_K", "Q6_K")]
    weight = ops.concatenate([*parts, (torch.randn(6, 256) / 16).to(dtype)])
    x, bias = (torch.randn(3, 256) / 2).to(dtype), torch.randn(66) / 2
    packed = ops.pack_linear(weight.to(backend.device), bias.to(backend.device), gated=gated)
    assert len(packed.parts) == 3
    actual = backend.call(ops.linear, x.to(backend.device), packed, "silu")
    assert_close(actual, reference.linear(x, weight, bias, "silu", gated=gated))
