"""GLM-5.3-Flash's family against transformers. `test_image_families.py` has it too, with images."""

import json
import random
from copy import deepcopy

import pytest
import transformers

from tests import published, tiny, tiny_hybrids, tiny_vision
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_experts import assert_same_in_any_batch
from tests.models.test_families import CHUNKED, scored
from tests.models.test_hybrids import (
    PROMPT,
    add_tensors,
    assert_bfloat16_strays_little,
    assert_matches,
)

pytestmark = [
    pytest.mark.usefixtures("threaded_ranks"),
    pytest.mark.filterwarnings("ignore:::peft"),
]

FOUR_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "indexed_attention"] * 2,
    "mlp_layer_types": ["dense", "sparse", "sparse", "dense"],
}
OTHERWISE = {
    "layer_types": ["linear_attention", *["indexed_attention"] * 2, "linear_attention"],
    "indexer_types": ["full", "full", "shared", "full"],
    "linear_lower_bound": None,
    "linear_conv_kernel_dim": 3,
    "hc_mult": 3,
    "index_kpool": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "norm_topk_prob": False,
    "attention_bias": True,
}


def config_of(**changes):
    config, _ = tiny_vision.FAMILIES["glm5_next"](**FOUR_LAYERS | changes)
    return config


def save(folder, original=True, **changes):
    """As initialised, a state would be forgotten at once, and a pool's gates all alike."""
    auto, saving = transformers.AutoModelForImageTextToText, {"save_original_format": original}
    model = tiny_hybrids.save_config(folder, config_of(**changes), auto, **saving)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.normal_(std=0.5)
    model.save_pretrained(folder, **saving)
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm5_next")
    return folder, save(folder)


def test_matches_transformers_and_itself_in_any_batch(saved, make_llm):
    folder, model = saved
    llm = make_llm(folder, **CHUNKED)
    assert_matches(llm, model)
    assert_same_in_any_batch(llm)


@pytest.mark.extended
@pytest.mark.parametrize(
    "change", [{"index_topk": 16}, {"swiglu_limit": 1.1}, {"hc_sinkhorn_iters": 2}], ids=str
)
def test_the_comparison_notices_each_setting(saved, make_llm, change):
    folder, model = saved
    with pytest.raises(AssertionError):
        assert_matches(make_llm(folder, hf_overrides={"text_config": change}, **CHUNKED), model)


@pytest.mark.parametrize(
    ("changes", "shards", "stages"),
    [
        (OTHERWISE, 2, 2),
        pytest.param({"index_kpool": 16, "index_topk": 32}, 3, 1, marks=pytest.mark.extended),
        pytest.param({"index_kpool": 1, "hc_mult": 1}, 1, 4, marks=pytest.mark.extended),
    ],
)
def test_on_several_ranks_under_transformers_own_names(changes, shards, stages, tmp_path, make_llm):
    model = save(tmp_path, original=False, **changes)
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(shards, stages)), model)


@pytest.mark.extended
def test_chunks_hits_and_drafts_may_end_anywhere_in_a_pool(saved, make_llm):
    (folder, _), rng = saved, random.Random(0)
    stem = [rng.randrange(3, 9) for _ in range(70)]
    prompts = [{"prompt_token_ids": [*stem[: rng.randrange(30, 70)], 20 + i]} for i in range(6)]

    def answers(hits=True, **options):
        llm = make_llm(folder, enable_prefix_caching=hits, **CHUNKED | options)
        params = {"temperature": 0, "logprobs": 2, "max_tokens": 14, "ignore_eos": True}
        rounds = [tiny.generate(llm, prompts, **params) for _ in range(2)]
        assert any(each.num_cached_tokens for each in rounds[1]) == hits
        return [each.outputs[0].logprobs for outputs in rounds for each in outputs]

    expected = answers(hits=False, max_num_batched_tokens=512)
    assert answers(max_num_batched_tokens=7) == expected
    assert answers(speculative_config={"method": "ngram", "num_speculative_tokens": 5}) == expected


def test_a_checkpoint_as_it_is_published(tmp_path, make_llm):
    """Block FP8 but for KDA and the indexer, a head past the last layer, and older settings."""
    model = save(tmp_path, hidden_size=64, moe_intermediate_size=64, q_lora_rank=64)
    rules = {r"language_model.*(\.mlp\..*_proj|[13]\.self_attn\.\w*_proj)": published.block_fp8}
    floats = [f"model.layers.{i}.self_attn" for i in (0, 2)] + ["indexer", "visual", "lm_head"]
    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32], "modules_to_not_convert": floats}
    text = {k: v for k, v in model.config.text_config.to_dict().items() if "linear_" not in k}
    text["linear_attn_config"] = {"num_heads": 6, "head_dim": 16, "gate_lower_bound": -2.0}
    text["layer_types"] = ["linear_attention", "deepseek_sparse_attention"] * 2
    text |= {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "mla_use_nope": True}
    model = published.quantize(tmp_path, model, rules, quantization_config=fp8, text_config=text)
    add_tensors(tmp_path, "model.language_model.layers.4.eh_proj.weight")
    assert_matches(make_llm(tmp_path, **CHUNKED), model)


def test_a_flat_config_of_the_text_model(saved, tmp_path, make_llm):
    folder, model = saved
    values = model.config.text_config.to_dict()
    values |= {"model_type": "glm5_next", "architectures": ["Glm5NextForCausalLM"]}
    (tmp_path / "config.json").write_text(json.dumps(values))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    assert scored(make_llm(tmp_path, **CHUNKED), PROMPT) == scored(
        make_llm(folder, **CHUNKED), PROMPT
    )


@pytest.mark.extended
def test_a_trainers_weights_replace_the_publishers(saved, tmp_path, make_llm):
    folder, trained = saved[0], deepcopy(saved[1])
    for tensor in trained.state_dict().values():
        tensor.mul_(1.1)
    trained.save_pretrained(tmp_path)
    llm = make_llm(folder, **CHUNKED)
    before = scored(llm, PROMPT)
    llm.load_weights(trained.state_dict())
    assert before != scored(llm, PROMPT) == scored(make_llm(tmp_path, **CHUNKED), PROMPT)


@pytest.mark.extended
def test_adapters_match_peft(saved, tmp_path, make_llm):
    folder, base = saved
    modules = r".*language_model.*\.([qkvob]_proj|[fgq]_[ab]_proj|wq_b|wk|mlp\.(up|down)_proj)"
    model, adapter = save_adapter(tmp_path, deepcopy(base), target_modules=modules)
    llm = make_llm(folder, enable_lora=True, **CHUNKED, **layout(2))
    assert error_with(llm, model, adapter) < 1e-3 < error_with(llm, model, None)


@pytest.mark.gpu
@pytest.mark.extended
def test_bfloat16_on_a_gpu_strays_no_further_than_in_transformers(tmp_path, make_llm):
    """No token and no expert is left out, or one choice that rounding turns would be most of it.

    `test_pooled_entries.py` has a test with both choices.
    """
    model = save(tmp_path, index_topk=32, num_experts_per_tok=6)
    assert_bfloat16_strays_little(make_llm, tmp_path, model)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"hc_mult": 5}, {}, "hc_mult=5 .* 1 to 4 streams"),
        ({"hc_sinkhorn_iters": 0}, {}, "hc_sinkhorn_iters must be"),
        ({"linear_lower_bound": 0.0}, {}, "linear_lower_bound 0.0"),
        ({"swiglu_limit": 0.0}, {}, "swiglu_limit 0.0"),
        ({"hidden_act": "gelu"}, {}, "hidden_act 'gelu'"),
        ({"index_kpool_always_select_tail": False}, {}, "select_tail False"),
        ({"index_topk": 0}, {}, "cannot keep 0 entries"),
        ({}, layout(4), "the 6 KDA heads. It may be 1, 2, 3, 6 for"),
    ],
)
def test_what_cannot_run_is_refused(changes, options, message, tmp_path, make_llm):
    config_of(**changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_llm(tmp_path, load_format="dummy", **options)
