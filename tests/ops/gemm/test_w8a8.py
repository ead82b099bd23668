"""W8A8 on a GPU. In the emulator, plain loops stand in for CUTLASS; all else is the real thing."""

from dataclasses import replace

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.gemm.w8a8 import W8A8Linear
from octavo.ops.gemm.weight_only import WeightOnlyLinear
from tests import emulator
from tests.ops import harness, weights
from tests.ops.harness import EMULATED, assert_close, moved, strided

FP8 = torch.float8_e4m3fn
FORMATS = {
    "int8": ops.InputFormat(torch.int8),
    "int8-static": ops.InputFormat(torch.int8, 2**-6, -37),
    "fp8": ops.InputFormat(FP8),
    "fp8-static": ops.InputFormat(FP8, 2**-8),
    "fp8-blocks": ops.InputFormat(FP8, by_block=True),
}
each_format = pytest.mark.parametrize("into", FORMATS.values(), ids=FORMATS)


@pytest.fixture(params=[emulator.SM_90] if EMULATED else harness.GPU_BACKENDS, ids=str)
def nvidia(request):
    with request.param.selected() as selected:
        yield selected


def needs(gpu, dtype, block_scales=False):
    if not ops.has_scaled_mm(torch.device(gpu.device), dtype, block_scales=block_scales):
        pytest.skip("this GPU has no such kernel")


def restored(rows):
    scales = rows.scales.cpu().double().repeat_interleave(rows.shape[1] // rows.scales.shape[1], 1)
    return (rows.values.cpu().double() - rows.format.zero_point) * scales


def assert_nearest(rows, x):
    """The scales are right, and no code lies nearer to any value than the one it has."""
    into, x = rows.format, x.cpu().double()
    groups = x.unflatten(1, (rows.scales.shape[1], -1))
    largest = 127 if into.dtype == torch.int8 else 448
    scales = (
        groups.abs().amax(2) / largest if into.scale is None else 0 * groups[..., 0] + into.scale
    )
    torch.testing.assert_close(rows.scales.cpu().double(), scales, rtol=1e-6, atol=1e-30)
    exact = (groups / scales[..., None].clamp(min=1e-30)).flatten(1) + into.zero_point
    codes = torch.arange(256).byte().view(into.dtype).double().nan_to_num()
    least = (exact[..., None] - codes).abs().amin(-1)
    assert ((rows.values.cpu().double() - exact).abs() <= least + 1e-4).all()


@each_format
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 384), (torch.float32, 128), (torch.float16, 8320)]
)
def test_quantize(gpu, into, dtype, width):
    x = strided(2, width, dtype=dtype)
    x[1, :200] = 0
    assert_nearest(gpu.call(ops.quantize, moved(x, gpu.device), into), x)


@each_format
def test_a_row_of_zeros_stays_zero(gpu, into):
    rows = gpu.call(ops.quantize, torch.zeros(1, 256, device=gpu.device).half(), into)
    assert not restored(rows).any()


@each_format
def test_fused_with_the_activation(gpu, into):
    x = moved(2 * strided(3, 512, dtype=torch.bfloat16), gpu.device)
    rows = gpu.call(ops.quantize, x, into, "silu", gated=True)
    assert_nearest(rows, ops.activate(x, "silu", gated=True))


@each_format
@pytest.mark.parametrize("center", [False, True])
def test_fused_with_the_norm(gpu, into, center):
    x, residual = torch.randn(2, 3, 256, device=gpu.device).half()
    weight, bias = torch.randn(2, 256, device=gpu.device)
    options, trunk = {"eps": 1e-5, "center": center, "branch_scale": 0.5}, residual.clone()
    rows = gpu.call(ops.norm_and_quantize, x, weight, bias, into=into, residual=trunk, **options)
    assert_nearest(rows, ops.norm(x, weight, bias, residual=residual, **options))
    assert torch.equal(trunk, residual)


def random_codes(rows, depth, dtype):
    return (weights.int8 if dtype == torch.int8 else weights.fp8)(rows, depth).values


def fast_accumulation(a, b):
    """A model of FP8 tensor cores, as DeepSeek-V3's report describes them.

    They add 32 products at a time to the sum. All are first aligned to the largest, and cut off 13
    bits below its leading one.
    """
    total = torch.zeros(len(a), b.shape[1], 1, dtype=torch.float64)
    for columns, rows in zip(a.double().split(32, 1), b.double().split(32), strict=True):
        terms = torch.cat([total, columns[:, None] * rows.T], 2)
        unit = (terms.abs().amax(2, keepdim=True).frexp().exponent - 14.0).exp2()
        total = ((terms / unit).trunc() * unit).sum(2, keepdim=True)
    return total[..., 0]


def fast_accumulation_bound(a, b):
    """How far that may be from the exact product, for operands of random sign.

    A product loses less than 2^-13 of the sum so far, towards zero, so K losses add up as a random
    walk of deviation below `sqrt(K / 3) * 2^-13 * |sum so far|`. That sum wanders from 0 to the
    result, and strays from the straight line by half of a typical result. Three times `sqrt(K / 3)`
    of a typical result and its own is then over six deviations.
    """
    a, b, depth = a.double(), b.double(), len(b)
    typical = a.norm(dim=1, keepdim=True) * b.norm(dim=0) / depth**0.5
    return (3 * depth) ** 0.5 * 2**-13 * (typical + (a @ b).abs())


def test_the_bound_of_fast_accumulation_fits_its_model():
    a, b = random_codes(64, 2064, FP8), random_codes(128, 2064, FP8).T
    error = (fast_accumulation(a, b) - a.double() @ b.double()).abs()
    assert 0.2 < (error / fast_accumulation_bound(a, b)).max() < 0.6


@pytest.mark.parametrize("dtype", [torch.int8, FP8])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("m", [0, 1, 33, 131])
@pytest.mark.parametrize("per_tensor", [False, True])
def test_cutlass_scaled_mm(nvidia, dtype, out_dtype, m, per_tensor):
    needs(nvidia, dtype)
    n, k = (24, 48) if EMULATED else (1032, 2064)
    a, b = random_codes(m, k, dtype), random_codes(n, k, dtype).T
    shapes = [(), ()] if per_tensor else [(m, 1), (1, n)]
    scales = [(torch.rand(shape) + 0.5) / b.float().std() / k**0.25 / 2 for shape in shapes]
    bias = None if per_tensor else torch.randn(n)
    arguments = moved((a, b, *scales, out_dtype, bias), nvidia.device)
    out = nvidia.call(ops.cutlass_scaled_mm, *arguments).cpu()

    a, b = a.double() * scales[0], b.double() * scales[1]
    expected = a @ b + (0 if per_tensor else bias)
    allowed = harness.TOLERANCE[out_dtype] * (1 + expected.abs())
    if dtype == FP8 and not EMULATED:
        allowed += fast_accumulation_bound(a, b)
    assert out.dtype == out_dtype and ((out - expected).abs() <= allowed).all()


def square_blocks(n, k):
    weight = weights.fp8(n, k, 128)
    return replace(weight, scales=weight.scales[::128].repeat_interleave(128, 0))


def test_block_scales_in_any_layout(nvidia):
    needs(nvidia, FP8, block_scales=True)
    a, b = weights.fp8(5, 384, 128), square_blocks(256, 384)
    arguments = a.values, b.values.T, a.scales * 8, b.scales[::128].T, torch.bfloat16
    out = nvidia.call(ops.cutlass_scaled_mm, *moved(arguments, nvidia.device))
    assert_close(out, (8 * a.dequantize() @ b.dequantize().T).bfloat16())


LAYERS = {
    "int8": weights.int8,
    "int8-static": lambda n, k: weights.int8(n, k, ops.InputScaling(2**-6, -37, symmetric=False)),
    "fp8": weights.fp8,
    "fp8-static": lambda n, k: replace(weights.fp8(n, k), inputs=ops.InputScaling(2**-8)),
    "fp8-blocks": square_blocks,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_layers(nvidia, kind):
    into = FORMATS[kind]
    needs(nvidia, into.dtype, into.by_block)
    weight, bias = LAYERS[kind](512, 256), torch.randn(512) / 2
    packed = ops.pack_linear(weight.to(nvidia.device), bias, gated=True)
    assert isinstance(packed, W8A8Linear) and packed.input_format == into
    x = (torch.randn(3, 256, device=nvidia.device) / 2).bfloat16()
    out, rows = nvidia.call(ops.linear, x, packed, "silu"), ops.quantize(x, into)
    assert_close(out, reference.linear(restored(rows), weight, bias, "silu", gated=True).bfloat16())
    assert torch.equal(ops.linear(rows, packed, "silu"), out)
    assert_nearest(nvidia.call(ops.linear_and_quantize, rows, packed, "silu", into=into), out)


def test_what_cutlass_cannot_take_keeps_16_bit_inputs():
    def packed_as(weight):
        return type(ops.pack_linear(weight))

    with emulator.SM_90.selected():
        assert packed_as(weights.int8(16, 40)) is WeightOnlyLinear
        assert (
            packed_as(weights.int8(16, 32, ops.InputScaling(symmetric=False))) is WeightOnlyLinear
        )
        assert packed_as(replace(weights.fp8(16, 32), inputs=None)) is WeightOnlyLinear
        assert (
            packed_as(weights.fp8(128, 256, 128)) is WeightOnlyLinear
        )  # Each row has its own scales.
    with replace(emulator.SM_89, capability=80).selected():
        assert packed_as(weights.int8(16, 32)) is W8A8Linear
        assert packed_as(weights.fp8(16, 32)) is WeightOnlyLinear
    with emulator.GFX90A.selected():
        assert packed_as(weights.int8(16, 32)) is WeightOnlyLinear


def test_refusals(nvidia):
    needs(nvidia, torch.int8)
    a, one = moved((random_codes(16, 32, torch.int8), torch.ones(1)), nvidia.device)
    for arguments, message in [
        ((a, a.T.contiguous(), one, one, torch.half), "weight must have stride 1"),
        ((a[:, :24], a[:, :24].T, one, one, torch.half), "16 must divide K"),
        ((a, a.T, one.repeat(3), one, torch.half), r"x_scales must have shape \[16, 1\]"),
        ((a, a.T, one, one, torch.float32), "out must be float16 or bfloat16"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.cutlass_scaled_mm(*arguments)
    rows = ops.quantize(a.half(), FORMATS["fp8"])
    with pytest.raises(ValueError, match="but the layer takes"):
        ops.linear(rows, ops.pack_linear(weights.int8(16, 32).to(nvidia.device)))
    with pytest.raises(ValueError, match="does not take quantised"):
        ops.linear(rows, ops.pack_linear(a.half()))
