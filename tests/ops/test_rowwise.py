from typing import get_args

import pytest
import torch

from octavo import ops
from tests.ops.harness import assert_close, compare, ints, strided


@pytest.mark.parametrize("width", [1, 37, 576])
@pytest.mark.parametrize("accumulate", [False, True])
def test_embed(backend, dtype, width, accumulate):
    out, table = strided(5, width, dtype=dtype), strided(50, width, dtype=dtype)
    compare(backend, "embed", out, table, ints([49, 0, 7, 7, 16]), scale=1.5, accumulate=accumulate)


@pytest.mark.parametrize("shape", [(0, 8), (3, 37), (5, 3, 80)])
@pytest.mark.parametrize("accumulate", [False, True])
def test_copy(backend, dtype, shape, accumulate):
    out, x = strided(*shape, dtype=dtype), strided(*shape, dtype=dtype, pad=3)
    compare(backend, "copy", out, x, accumulate=accumulate)


@pytest.mark.parametrize("shape", [(0, 8), (1, 1), (3, 37), (7, 576), (2, 4099)])
@pytest.mark.parametrize("center", [False, True])
def test_norm(backend, dtype, shape, center):
    x, weight = strided(*shape, dtype=dtype), torch.randn(shape[1])
    bias = torch.randn(shape[1]) if center else None
    compare(backend, "norm", x + 2, weight, bias, eps=1e-5, center=center)
    residual = strided(*shape, dtype=dtype, pad=3)
    options = {"eps": 1e-3, "center": center, "residual": residual, "branch_scale": 0.25}
    compare(backend, "norm", x, weight.to(dtype), **options)


@pytest.mark.parametrize("activation", get_args(ops.Activation))
@pytest.mark.parametrize("gated", [False, True])
def test_activate(backend, dtype, activation, gated):
    for width in 2, 70, 1024:
        compare(backend, "activate", strided(3, width, dtype=dtype), activation, gated=gated)


@pytest.mark.parametrize("activation", get_args(ops.Activation))
def test_activations_far_from_zero(backend, dtype, activation):
    x = torch.cat([torch.linspace(-120, 120, 2001), torch.tensor([-6e4, 6e4, 0])])
    compare(backend, "activate", x[None].to(dtype), activation)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_widens_and_rounds_as_torch_does(cpu, narrow):
    def converted(values, dtype):
        out = torch.empty(1, len(values), dtype=dtype)
        ops.embed(out, values[None], ints([0]))
        torch.testing.assert_close(out[0], values.to(dtype), rtol=0, atol=0, equal_nan=True)
        return out[0]

    every = torch.arange(-(2**15), 2**15).short().view(narrow)
    wide = converted(every, torch.float32)
    ties = (wide[1:] / 2) + (wide[:-1] / 2)
    converted(torch.cat([wide, ties, ties * 1.0000002, wide * 1.7]), narrow)


@pytest.mark.parametrize(("groups", "size"), [(1, 1), (3, 37), (5, 128), (2, 1100 * 8)])
def test_gates(backend, activations, groups, size):
    for tokens in 0, 3:
        x, gate = (strided(tokens, groups, size, dtype=activations) for _ in range(2))
        compare(backend, "apply_gate", x, gate)
        compare(backend, "apply_gate", x[:, 0], gate[:, 0], "silu")
        compare(backend, "gated_norm", x, gate, torch.randn(size), eps=1e-5)
        compare(backend, "gated_norm", x, gate, torch.randn(groups, size), eps=0.1, gate_first=True)


def test_the_gated_norms_are_those_of_transformers():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHRMSNormGated
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

    x, gate = torch.randn(2, 5, 3, 24)
    qwen, mamba = Qwen3_5RMSNormGated(24, eps=0.1), NemotronHRMSNormGated(72, 24, eps=0.1)
    for module in qwen, mamba:
        module.weight.requires_grad_(False).normal_()
    assert_close(ops.gated_norm(x, gate, qwen.weight, eps=0.1), qwen(x, gate))
    ours = ops.gated_norm(x, gate, mamba.weight.view(3, 24), eps=0.1, gate_first=True)
    assert_close(ours.flatten(1), mamba(x.flatten(1), gate.flatten(1)))


@pytest.mark.parametrize("width", [5, 520])
def test_clamped_swiglu(backend, activations, width):
    x = strided(3, 2 * width, dtype=activations)
    x[0, 0], x[1, width] = torch.nan, torch.nan
    compare(backend, "clamped_swiglu", x, 0.75, 1.7, 0.5)
