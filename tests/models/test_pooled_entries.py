"""The families that select among pooled entries, with caches of 16 and 8 bits."""

import random
from contextlib import nullcontext
from functools import partial

import pytest

from tests import tiny, tiny_deepseek_v4, tiny_hybrids
from tests.models import test_glm5_next
from tests.models.test_deepseek_sparse import errors
from tests.models.test_families import CHUNKED
from tests.ops.harness import GPU_BACKENDS
from tests.runner.test_hybrid_features import PLAIN, drafting_workload
from tests.runner.test_speculation import NGRAM, run

TWO_LAYERS = {"num_hidden_layers": 2}
V4 = {"compress_ratios": [4, 128], "compress_rate_hca": 16, "num_hash_layers": 1}
V4 |= {"index_topk": 3, "sliding_window": 6}
HYBRID = TWO_LAYERS | {"layer_types": ["linear_attention", "indexed_attention"]}
FAMILIES = {
    "deepseek_v4": partial(tiny_deepseek_v4.save, **TWO_LAYERS | V4),
    "glm5_next": partial(test_glm5_next.save, **HYBRID, mlp_layer_types=["dense", "sparse"]),
    "qwen4_moe": partial(tiny_hybrids.save, name="qwen4_moe_text", **HYBRID, ple_layer_ids=[1]),
}
KEEPING_ALL = {
    "deepseek_v4": {"index_topk": 64},
    "glm5_next": {"text_config": {"index_topk": 64}},
    "qwen4_moe": {"indexer_budget": 64},
}
PROMPT = tiny.random_prompt(random.Random(0), 48)
SMALL = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}
FP8 = {"kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, FAMILIES[request.param](folder), KEEPING_ALL[request.param]


def usual_error(llm, model):
    """Among the tokens that see more than an indexer keeps."""
    return errors(llm, model, PROMPT)[24:].median()


def error_of_keeping_all(make_llm, saved):
    """Rounding may change a choice, so this is what an error is measured against."""
    folder, model, changes = saved
    return usual_error(make_llm(folder, hf_overrides=changes, **CHUNKED), model)


@pytest.mark.gpu
@pytest.mark.extended
def test_bfloat16_on_a_gpu_selects_as_float32_does(saved, make_llm):
    limit = error_of_keeping_all(make_llm, saved) / 10
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(saved[0], device=gpu.device, **CHUNKED | SMALL | {"dtype": "bfloat16"})
        assert usual_error(llm, saved[1]) < limit


@pytest.mark.extended
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_fp8_cache_strays_little(saved, on_gpu, make_llm):
    limit = error_of_keeping_all(make_llm, saved) / 5
    with GPU_BACKENDS[0].selected() if on_gpu else nullcontext() as gpu:
        where = {"device": gpu.device, "dtype": "bfloat16"} if gpu else {}
        assert usual_error(make_llm(saved[0], **CHUNKED | SMALL | FP8 | where), saved[1]) < limit


@pytest.mark.extended
def test_an_fp8_cache_changes_no_bit_in_any_batch_or_with_hits_drafts_and_forks(saved, make_llm):
    folder, (prompts, params) = saved[0], drafting_workload(8)
    expected, _ = run(make_llm(folder, **PLAIN | FP8), prompts, params)
    llm = make_llm(folder, max_num_batched_tokens=23, speculative_config=NGRAM, **FP8)
    for _ in range(2):
        assert run(llm, prompts, params)[0] == expected
    assert run(make_llm(folder, **PLAIN), prompts, params)[0] != expected
