import random

import pytest
import torch

from octavo.weights.rounding import Scheme, quantize
from tests import tiny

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
