import random

import pytest
import torch

from octavo.core.options import DEFAULT_MODEL, ModelOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.weights.repository import Repository
from octavo.weights.rounding import Scheme, quantize
from tests import tiny
from tests.ops.harness import CPU_BACKENDS, FLOATS

INT4 = Scheme("grouped", 4, 32, symmetric=False)


def relative_error(matrix, scheme, **options):
    return (quantize(matrix, scheme, **options).dequantize() - matrix).norm() / matrix.norm()


# A uniform grid's error is its step over sqrt(12). These rows span about 6.2 deviations, groups of
# 32 about 4.1, and e4m3's steps are 1/16 to 1/8 of the value.
@pytest.mark.parametrize(
    ("scheme", "bound"),
    [
        (Scheme("int8"), 0.008),
        (Scheme("fp8"), 0.03),
        (Scheme("fp8", 8, 32, 32), 0.03),
        (INT4, 0.08),
    ],
)
def test_the_error_is_that_of_the_grid(scheme, bound):
    matrix = torch.randn(600, 300)
    matrix[0], matrix[1] = 0, 0.5
    assert relative_error(matrix, scheme) < bound


def test_the_search_beats_the_extremes():
    matrix = torch.randn(64, 512)
    assert relative_error(matrix, INT4) < 0.97 * relative_error(matrix, INT4, search=False)


def test_a_row_rounds_alike_in_any_matrix():
    matrix = torch.randn(200, 96)
    whole = quantize(matrix, INT4).dequantize()
    for rows in slice(0, 1), slice(3, 10), slice(50, 93):
        assert torch.equal(quantize(matrix[rows], INT4).dequantize(), whole[rows])


def awkward_matrices(dtype):
    """Short groups, rows that fill no vector, rows of one sign or of zeros, and other strides."""
    for rows, columns in (1, 1), (3, 31), (5, 33), (37, 100), (64, 256):
        matrix = (torch.randn(rows, columns) * torch.rand(rows, 1)).to(dtype)
        matrix[1::5], matrix[2::5], matrix[3::5] = 0, matrix[2::5].abs(), -matrix[3::5].abs()
        yield from (matrix, matrix.T, matrix[:, columns // 3 :])


@pytest.mark.parametrize("cpu", CPU_BACKENDS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("search", [True, False])
def test_a_cpu_rounds_to_the_same_four_bits_as_a_gpu(cpu, dtype, search, monkeypatch):
    for matrix in awkward_matrices(dtype):
        with cpu.selected():
            ours = quantize(matrix, INT4, search=search)
        with monkeypatch.context() as patch:
            patch.setattr("octavo.ops.is_gpu", lambda device: True)
            expected = quantize(matrix, INT4, search=search)
        assert ours.group_size == expected.group_size
        for name in "values", "scales", "zeros":
            assert torch.equal(getattr(ours, name), getattr(expected, name)), name


@pytest.mark.parametrize("dtype", FLOATS)
def test_rotated_rows_are_within_half_a_step_and_alike_at_every_level(dtype):
    hadamard = torch.tensor(
        [[(-1.0) ** (i & j).bit_count() for i in range(32)] for j in range(32)], dtype=torch.float64
    )
    for matrix in awkward_matrices(dtype):
        padded = torch.nn.functional.pad(matrix.double(), (0, -matrix.shape[1] % 32))
        exact = (padded.unflatten(1, (-1, 32)) @ hadamard / 32).flatten(1)
        first = quantize(matrix, Scheme("rotated"))
        steps = exact.abs().amax(1, keepdim=True).clamp(min=1e-20) / 127
        torch.testing.assert_close(first.scales.double(), steps, rtol=1e-6, atol=0)
        assert (first.values - exact / steps).abs().max() < 0.5001
        for cpu in CPU_BACKENDS:
            with cpu.selected():
                weight = quantize(matrix, Scheme("rotated"))
            assert torch.equal(weight.values, first.values)
            assert torch.equal(weight.scales, first.scales)


@pytest.mark.parametrize("cpu", CPU_BACKENDS, ids=str)
@pytest.mark.parametrize("scheme", [INT4, Scheme("rotated")])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_weight_that_is_not_finite_is_not_hidden(cpu, scheme, bad):
    matrix = torch.randn(65, 64)
    matrix[:64].diagonal().fill_(bad)
    with cpu.selected():
        finite = quantize(matrix, scheme).dequantize().isfinite().all(1)
    assert finite.tolist() == [False] * 64 + [True]


@pytest.mark.parametrize("cache", ["auto", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("mode", ["int8", "int4", "fp8"])
def test_a_request_has_the_same_answer_in_any_batch(make_llm, mode, cache):
    prompts = [tiny.random_prompt(random.Random(n), n) for n in (50, 3, 21)]
    params = {"temperature": 0, "logprobs": 2, "max_tokens": 6, "ignore_eos": True}
    options = {"quantization": mode, "kv_cache_dtype": cache}
    together = tiny.generate(make_llm(**options, max_num_batched_tokens=19), prompts, **params)
    alone = make_llm(**options, enforce_eager=True)
    for prompt, output in zip(prompts, together, strict=True):
        (single,) = tiny.generate(alone, prompt, **params)
        assert single.outputs[0].logprobs == output.outputs[0].logprobs
    (plain,) = tiny.generate(make_llm(), prompts[0], **params)
    assert plain.outputs[0].logprobs != together[0].outputs[0].logprobs


def test_a_method_that_needs_a_checkpoint_is_refused_without_one(make_llm):
    with pytest.raises(ValueError, match="not a quantised checkpoint"):
        make_llm(quantization="awq")


def test_int4_keeps_the_sensitive_matrices_wider():
    options = ModelOptions(DEFAULT_MODEL, quantization="int4")
    model = build_model(read_config(Repository(options)), options)
    names = [name for layer in model.layers() for name in layer.names if name.endswith("_proj")]
    expected = {f"{i}.self_attn.{kind}_proj" for i in range(30) for kind in "kv"}
    expected |= {f"{i}.mlp.down_proj" for i in (0, 1, 2, 28, 29)}
    expected |= {"29.mlp.gate_proj", "29.mlp.up_proj"}
    for device in map(torch.device, ("cpu", "cuda")):
        wide = [n for n in names if model.quantization.scheme(n, "block", device).bits == 8]
        assert {name.removeprefix("model.layers.") for name in wide} == expected
