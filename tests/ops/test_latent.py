"""Preparing rows, and per-head linear layers: against float64, and themselves in another batch."""

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.trials import Inputs
from octavo.ops.runtime.invariance import batch_invariant
from tests.ops.harness import FLOATS, assert_close, compare, ints, moved, strided, threads


def turning(size, **options):
    return {"positions": ints([3, 0, 8, 8, 1]), "cos_sin": torch.randn(9, size), **options}


def normed(size, **options):
    return {"norm_size": size, "weight": torch.randn(size), "eps": 0.1, **options}


USES = {
    "latent": lambda: (1, 576, normed(512) | turning(64, rotary_start=512, interleaved=True)),
    "index key": lambda: (1, 128, normed(128, bias=torch.randn(128), center=True) | turning(64)),
    "no weight": lambda: (3, 40, {"norm_size": 40} | turning(8, rotary_start=32)),
    "turned back": lambda: (2, 22, turning(6, rotary_start=13, interleaved=True, inverse=True)),
    "halves back": lambda: (2, 1024, turning(40, rotary_start=8, inverse=True)),
    "copy": lambda: (5, 3, {}),
}


@pytest.mark.parametrize("use", USES)
def test_rotate_rows(backend, dtype, use):
    heads, width, options = USES[use]()
    x, out = (strided(5, heads, width, dtype=dtype) for _ in range(2))
    cache = torch.randn(heads, 3, 4, width).to(dtype).transpose(0, 1)
    compare(backend, "rotate_rows", x, out, cache=cache, slots=ints([11, -1, 0, 5, 4]), **options)


def test_rows_are_turned_in_place_and_back(backend):
    angles = torch.randn(9, 4)
    options = turning(8, rotary_start=4, cos_sin=torch.cat([angles.cos(), angles.sin()], 1))
    before = torch.randn(5, 2, 16)
    x, options = moved((before, options), backend.device)
    backend.call(ops.rotate_rows, x, x, **options)
    assert not torch.allclose(x.cpu(), before)
    backend.call(ops.rotate_rows, x, x, inverse=True, **options)
    assert_close(x, before)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_fp8_cache_is_scaled_and_saturates(backend, stored):
    x, scales = torch.randn(2, 2, 24), torch.tensor([0.5, 4])
    x[0, 0, :2] = torch.tensor([torch.inf, -1e9])
    cache = torch.zeros(1, 2, 2, 24, dtype=stored, device=backend.device)
    on_device = moved({"x": x, "cache_scales": scales, "slots": ints([0, 1])}, backend.device)
    backend.call(ops.rotate_rows, cache=cache, **on_device)
    limit = torch.finfo(stored).max
    expected = (x / scales[:, None]).clamp(-limit, limit).to(stored)
    assert torch.equal(cache.cpu()[0].transpose(0, 1).float(), expected.float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": ints([4] * 5)}, "a slot is outside the cache"),
        (turning(8, positions=ints([9] * 5)), "a position is outside"),
        (turning(8, rotary_start=10), "fit in a row from rotary_start on"),
        ({"norm_size": 17}, "norm_size must be"),
        ({"weight": torch.ones(16)}, r"weight must have shape \[0\]"),
        ({"cache": None}, "an `out`, a cache, or both"),
    ],
)
def test_bad_arguments_of_rotate_rows_are_named(options, message):
    cached = {"cache": torch.zeros(1, 1, 4, 16), "slots": ints([-1] * 5)}
    with pytest.raises(ValueError, match=message):
        ops.rotate_rows(torch.ones(5, 1, 16), **cached | options)


def test_a_gpu_stays_inside_the_cache(gpu):
    whole = torch.zeros(2, 1, 4, 16, device=gpu.device)
    x, slots = moved((torch.ones(1, 1, 16), ints([4])), gpu.device)
    gpu.call(ops.rotate_rows, x, cache=whole[:1], slots=slots)
    assert not whole.any()


def grouped(backend, x, matrices):
    """The product, written to some channels of a wider tensor whose others must stay."""
    packed = ops.pack_grouped([matrix.to(backend.device) for matrix in matrices], x.dtype)
    wide = torch.ones(*x.shape[:2], len(matrices[0]) + 8, dtype=x.dtype, device=backend.device)
    backend.call(ops.grouped_linear, moved(x, backend.device), packed, wide[..., :-8])
    assert (wide[..., -8:] == 1).all()
    return wide[..., :-8].cpu()


@pytest.mark.parametrize(("tokens", "rows", "depth"), [(1, 80, 64), (150, 19, 24), (0, 16, 32)])
def test_grouped_linear(backend, activations, dtype, tokens, rows, depth):
    matrices = [torch.randn(depth, rows).div(8).to(dtype).T for _ in range(3)]
    x = strided(tokens, 3, depth, dtype=activations)
    assert_close(grouped(backend, x, matrices), reference.grouped_linear(x, matrices))


@pytest.mark.parametrize("kind", ["fp8-block", "int8", "w4", "NVFP4"])
def test_a_group_of_quantised_weights_is_a_linear_layer(cpu, kind):
    make = Inputs(torch.device("cpu"), torch.float32)
    matrices, x = [make.weight(kind, 40) for _ in range(3)], torch.randn(9, 3, 256)
    apart = [ops.linear(x[:, g], ops.pack_linear(matrix)) for g, matrix in enumerate(matrices)]
    assert torch.equal(grouped(cpu, x, matrices), torch.stack(apart, 1))


def test_a_gpu_dequantises_them(gpu):
    matrices = [Inputs(torch.device("cpu"), torch.float32).weight("w4", 8)] * 2
    x = torch.randn(3, 2, 256)
    assert_close(grouped(gpu, x, matrices), reference.grouped_linear(x, matrices))


def test_a_token_has_the_same_bits_in_any_batch(cpu):
    matrices, x = list(torch.randn(5, 70, 48).bfloat16()), torch.randn(300, 5, 48)
    whole = grouped(cpu, x, matrices)
    for count, rows in (3, slice(None)), (2, slice(7, 8)), (7, slice(100, 111)):
        with threads(count):
            assert torch.equal(grouped(cpu, x[rows], matrices), whole[rows])


@pytest.mark.parametrize("depth", [64, 40])
@pytest.mark.parametrize("floats", FLOATS, ids=str)
def test_so_it_has_on_a_gpu_if_that_is_required(gpu, floats, depth):
    matrices = list(torch.randn(2, 21, depth).div(8).to(floats))
    x = strided(35, 2, depth, dtype=floats)
    with batch_invariant():
        whole = grouped(gpu, x, matrices)
        assert torch.equal(grouped(gpu, x[13:14], matrices), whole[13:14])
    assert_close(whole, reference.grouped_linear(x, matrices))


def test_bad_arguments_of_grouped_linear_are_named():
    packed = ops.pack_grouped([torch.ones(4, 8)] * 2)
    with pytest.raises(ValueError, match=r"x must have shape \[\*, 2, 8\]"):
        ops.grouped_linear(torch.ones(1, 3, 8), packed)
    with pytest.raises(ValueError, match=r"out must have shape \[1, 2, 4\]"):
        ops.grouped_linear(torch.ones(1, 2, 8), packed, torch.ones(1, 2, 5))
    with pytest.raises(ValueError, match="all of the same shape"):
        ops.pack_grouped([torch.ones(4, 8), torch.ones(4, 9)])
