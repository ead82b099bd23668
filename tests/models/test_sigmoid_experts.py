"""GLM-4.5 and MiniMax-M2 against transformers, on small random models."""

import random

import pytest
from transformers import AutoConfig

from tests import published, tiny, tiny_hybrids
from tests.executor.test_layouts import layout
from tests.models.test_experts import assert_same_in_any_batch
from tests.models.test_families import CHUNKED, LLAMA, scored
from tests.models.test_hybrids import PROMPT, SMALL, add_tensors, assert_matches, edit_config
from tests.ops.harness import GPU_BACKENDS

pytestmark = pytest.mark.usefixtures("threaded_ranks")

SIZES = LLAMA | {"hidden_size": 64, "num_attention_heads": 4, "num_experts_per_tok": 3}
FAMILIES = {
    "glm4_moe": SIZES
    | {"moe_intermediate_size": 64, "n_routed_experts": 12, "n_shared_experts": 2}
    | {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
    | {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": SIZES | {"intermediate_size": 64, "num_local_experts": 5, "rotary_dim": 8},
}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
every_family = pytest.mark.parametrize("name", FAMILIES)


def save(folder, name, original=True, **changes):
    config = AutoConfig.for_model(name, **FAMILIES[name] | changes)
    return tiny_hybrids.save_config(folder, config, save_original_format=original)


def assert_same_with_hits_and_drafts(make_llm, folder, **options):
    """Against one eager step for a whole prompt, with no cache."""
    prompts = [{"prompt_token_ids": PROMPT["prompt_token_ids"][:n]} for n in (75, 54, 67, 1)]
    plain = make_llm(folder, dtype="float32", enforce_eager=True, enable_prefix_caching=False)
    expected = [scored(plain, prompt)[0] for prompt in prompts]
    drafts = {"model": str(folder), "num_speculative_tokens": 3}
    llm = make_llm(folder, speculative_config=drafts, **CHUNKED | options)
    assert scored(llm, prompts) == expected == scored(llm, prompts)
    assert tiny.generate(llm, prompts[0], max_tokens=1)[0].num_cached_tokens >= 48


@every_family
def test_matches_transformers_and_itself(name, tmp_path, make_llm):
    model = save(tmp_path, name)
    assert_matches(make_llm(tmp_path, model_impl="octavo", **CHUNKED), model)
    assert_same_with_hits_and_drafts(make_llm, tmp_path)


@pytest.mark.parametrize(
    ("name", "shards", "stages"),
    [*(pytest.param(n, 2, 2, marks=pytest.mark.extended) for n in FAMILIES), ("minimax_m2", 4, 1)],
)
def test_on_several_ranks_under_transformers_own_names(name, shards, stages, tmp_path, make_llm):
    """On four ranks, two hold each KV head."""
    plain = {"use_qk_norm": False, "attention_bias": False} if name == "glm4_moe" else {}
    model = save(tmp_path, name, original=False, **plain)
    llm = make_llm(tmp_path, **CHUNKED, **layout(shards, stages))
    assert_matches(llm, model, max_tokens=2)
    assert_same_in_any_batch(llm)


def test_minimax_as_it_is_published(tmp_path, make_llm):
    rules = {r"self_attn\.[qkvo]_proj|experts\.\d+\.w\d": published.block_fp8}
    left_out = ["gate", "e_score_correction_bias", "lm_head"]
    fp8 = BLOCKS | {"fmt": "float8_e4m3fn", "modules_to_not_convert": left_out}
    model = published.quantize(tmp_path, save(tmp_path, "minimax_m2"), rules)
    stated = {"rope_theta": 300.0, "rotary_dim": 8, "num_mtp_modules": 3, "use_qk_norm": True}
    stated |= {"qk_norm_type": "per_layer", "shared_intermediate_size": 0, "sliding_window": None}
    edit_config(
        tmp_path, "rope_parameters", "partial_rotary_factor", quantization_config=fp8, **stated
    )
    add_tensors(tmp_path, "model.layers.4.enorm.weight")
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(2)), model, max_tokens=2)


@pytest.mark.parametrize(
    ("rule", "config"),
    [
        (published.block_fp8, BLOCKS),
        (published.nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ],
)
def test_glm_as_it_is_published(rule, config, tmp_path, make_llm):
    model = save(tmp_path, "glm4_moe", intermediate_size=64)
    model = published.quantize(tmp_path, model, {r"_proj$": rule}, quantization_config=config)
    edit_config(tmp_path, "rope_parameters", rope_theta=300.0, partial_rotary_factor=0.5)
    add_tensors(tmp_path, "model.layers.2.eh_proj.weight")
    assert_matches(make_llm(tmp_path, **CHUNKED), model, max_tokens=2)
    add_tensors(tmp_path, "model.layers.3.eh_proj.weight")
    with pytest.raises(ValueError, match=r"does not use, such as model\.layers\.3"):
        make_llm(tmp_path)


@pytest.mark.gpu
@pytest.mark.extended
@every_family
def test_on_a_gpu(name, tmp_path, make_llm):
    model = save(tmp_path, name)
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(tmp_path, device=gpu.device, **CHUNKED, **SMALL)
        assert_matches(llm, model, tiny.random_prompt(random.Random(0), 9), 2)


@pytest.mark.parametrize("change", [{"qk_norm_type": "per_head"}, {"shared_intermediate_size": 8}])
def test_minimax_refuses_what_transformers_would_ignore(change, tmp_path, make_llm):
    AutoConfig.for_model("minimax_m2", **FAMILIES["minimax_m2"] | change).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{min(change)} .* is not implemented"):
        make_llm(tmp_path, load_format="dummy")
