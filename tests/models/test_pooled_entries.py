"""The families that select among pooled entries, where rounding may change a choice."""

import random
from functools import partial

import pytest

from tests import tiny, tiny_deepseek_v4, tiny_hybrids
from tests.models import test_glm5_next
from tests.models.test_deepseek_sparse import errors
from tests.models.test_families import CHUNKED
from tests.ops.harness import GPU_BACKENDS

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
