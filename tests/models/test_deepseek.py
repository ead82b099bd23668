"""Latent attention and DeepSeek's experts against transformers, on small random models."""

import random

import pytest
import torch
from transformers import AutoConfig

from octavo.core.options import ModelOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.sampling_params import BeamSearchParams
from octavo.weights.repository import Repository
from tests import tiny
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_experts import assert_same_in_any_batch
from tests.models.test_families import CHUNKED, scored
from tests.models.test_hybrids import (
    PROMPT,
    SMALL,
    add_tensors,
    assert_bfloat16_strays_little,
    assert_matches,
    edit_config,
)
from tests.ops.harness import CPU_BACKENDS, GPU_BACKENDS
from tests.runner.test_not_finite import finish
from tests.tiny_latent import DEEPSEEK, YARN, save_deepseek

pytestmark = [
    pytest.mark.usefixtures("threaded_ranks"),
    pytest.mark.filterwarnings("ignore:::peft"),
]

DIRECT = {"q_lora_rank": None, "attention_bias": True, "rope_interleave": False, "n_group": 1}
VARIANTS = {
    "v3": {"rope_scaling": YARN, "attention_bias": True},
    "moonlight": DIRECT | {"topk_group": 1, "norm_topk_prob": False, "tie_word_embeddings": True},
    "glm": {"model_type": "glm4_moe_lite", "mlp_layer_types": ["sparse", "dense"]},
}
PUBLISHED_ROWS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
PROJECTIONS = ["q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a small DeepSeek-V3, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, save_deepseek(folder, **VARIANTS["v3"])


@pytest.mark.parametrize("name", VARIANTS)
def test_matches_transformers_and_itself_in_any_batch(name, tmp_path, make_llm):
    model = save_deepseek(tmp_path, **VARIANTS[name])
    llm = make_llm(tmp_path, model_impl="octavo", **CHUNKED)
    assert_matches(llm, model)
    assert_same_in_any_batch(llm)


@pytest.mark.parametrize(("name", "shards", "stages"), [("v3", 2, 2), ("moonlight", 4, 1)])
def test_on_several_ranks_under_transformers_own_names(name, shards, stages, tmp_path, make_llm):
    model = save_deepseek(tmp_path, original=False, **VARIANTS[name])
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(shards, stages)), model, max_tokens=2)


@pytest.mark.extended
def test_rows_of_the_published_width_over_several_blocks_of_keys(tmp_path, make_llm):
    model = save_deepseek(tmp_path, **PUBLISHED_ROWS, rope_scaling=YARN)
    llm = make_llm(tmp_path, dtype="float32", max_num_batched_tokens=100)
    assert_matches(llm, model, tiny.random_prompt(random.Random(0), 400))


def test_a_token_costs_one_row_in_each_layer(tmp_path):
    AutoConfig.for_model("deepseek_v3").save_pretrained(tmp_path)
    options = ModelOptions(str(tmp_path))
    model = build_model(read_config(Repository(options)), options)
    specs = [layer.cache_spec for layer in model.layers() if hasattr(layer, "cache_spec")]
    assert [spec.elements for spec in specs] == [512 + 64] * 61


@pytest.mark.parametrize(
    "options",
    [
        {"enable_prefix_caching": False, "enforce_eager": True, "block_size": 32},
        {"num_gpu_blocks_override": 7, "max_model_len": 112},  # Which preempts.
        {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
    ],
    ids=["plain", "preempted", "drafts"],
)
def test_the_scheduler_changes_no_bit(options, saved, make_llm):
    def answers(llm):
        prompts = [{"prompt_token_ids": [5, 6, 7, 8] * n} for n in (11, 12, 3)]
        outputs = tiny.generate(llm, prompts, temperature=0, logprobs=1, max_tokens=30)
        return [output.outputs[0].logprobs for output in outputs]

    usual = make_llm(saved[0], dtype="float32")
    assert answers(make_llm(saved[0], **CHUNKED | options)) == answers(usual) == answers(usual)


def test_beams_copy_their_rows(saved, make_llm):
    folder, model = saved
    params = BeamSearchParams(beam_width=3, max_tokens=5, ignore_eos=True)
    (found,) = make_llm(folder, **CHUNKED).beam_search([PROMPT], params, use_tqdm=False)
    for beam in found.sequences:
        logprobs = tiny.reference_logprobs(model, beam.tokens)[-6:-1]
        assert abs(logprobs[range(5), beam.tokens[-5:]].sum() - beam.cum_logprob) < 1e-3


@pytest.mark.extended
def test_an_fp8_cache_takes_the_checkpoints_scale(tmp_path, make_llm):
    def error(**options):
        llm = make_llm(tmp_path, kv_cache_dtype="fp8", **CHUNKED, **options)
        (output,) = tiny.generate(llm, PROMPT, prompt_logprobs=1, logprobs=1, max_tokens=1)
        return tiny.logprob_errors(output, model).median()

    def scale_by(scale):
        names = (f"model.layers.{i}.self_attn.{kind}_scale" for i in (0, 1) for kind in "kv")
        model.save_pretrained(
            tmp_path, state_dict=model.state_dict() | {n: torch.tensor(scale) for n in names}
        )

    model = save_deepseek(tmp_path)
    assert 1e-4 < error() < 0.05
    scale_by(0.03)
    assert 1e-4 < error(**layout(2)) < 0.05
    scale_by(1e-3)  # So that most channels saturate.
    assert error() > 0.1


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", ["v3", "moonlight"])
def test_on_a_gpu(name, tmp_path, make_llm):
    model = save_deepseek(tmp_path, **VARIANTS[name])
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(tmp_path, device=gpu.device, **CHUNKED, **SMALL)
        assert_matches(llm, model, tiny.random_prompt(random.Random(0), 27), 3)


@pytest.mark.gpu
@pytest.mark.extended
def test_bfloat16_on_a_gpu_strays_no_further_than_in_transformers(tmp_path, make_llm):
    model = save_deepseek(tmp_path, **PUBLISHED_ROWS, first_k_dense_replace=2)
    assert_bfloat16_strays_little(make_llm, tmp_path, model)


@pytest.mark.parametrize(
    "backend",
    [CPU_BACKENDS[-1], pytest.param(GPU_BACKENDS[0], marks=pytest.mark.extended)],
    ids=str,
)
def test_a_nan_reaches_no_earlier_token_and_so_no_other_request(backend, tmp_path, make_llm):
    model, sound = save_deepseek(tmp_path, first_k_dense_replace=2), [*range(3, 21)]
    model.model.embed_tokens.weight.data[100] = torch.nan
    model.save_pretrained(tmp_path)
    with backend.selected():
        llm = make_llm(tmp_path, device=backend.device, **CHUNKED | SMALL | {"dtype": "bfloat16"})
        # The first chunk has the NaN, and its first page is published before anything fails.
        spoiled = finish(llm, spoiled={"prompt": sound[:16] + [100] * 10, "max_tokens": 1})
        assert "not finite" in spoiled["spoiled"].error
        (output,) = tiny.generate(llm, {"prompt_token_ids": sound}, logprobs=1, max_tokens=1)
    assert output.num_cached_tokens == 16 and output.outputs[0].cumulative_logprob > -20


def test_kimis_config_as_it_is_published(tmp_path, make_llm):
    model = save_deepseek(tmp_path, rope_scaling=YARN | {"rope_theta": 50000.0})
    own_code = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    published = {"model_type": "kimi_k2", "auto_map": own_code, "num_nextn_predict_layers": 0}
    published |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    published |= {"rope_theta": 50000.0, "rope_scaling": YARN}
    edit_config(tmp_path, "rope_parameters", "rope_interleave", "head_dim", **published)
    assert_matches(make_llm(tmp_path, model_impl="octavo", **CHUNKED), model, max_tokens=1)


def test_the_layer_that_drafts_is_skipped_and_no_other(tmp_path, make_llm):
    model = save_deepseek(tmp_path)
    add_tensors(tmp_path, "model.layers.2.eh_proj.weight", "model.layers.2.mlp.experts.down_proj")
    assert_matches(make_llm(tmp_path, **CHUNKED), model, max_tokens=1)
    add_tensors(tmp_path, "model.layers.3.eh_proj.weight")
    with pytest.raises(ValueError, match=r"does not use, such as model\.layers\.3\.eh_proj"):
        make_llm(tmp_path)


@pytest.mark.parametrize(
    ("name", "shards"), [("v3", 1), pytest.param("moonlight", 2, marks=pytest.mark.extended)]
)
def test_adapters_match_peft_but_for_the_absorbed_matrix(name, shards, tmp_path, make_llm):
    base = save_deepseek(tmp_path, **VARIANTS[name])
    llm = make_llm(tmp_path, enable_lora=True, **CHUNKED, **layout(shards))
    model, adapter = save_adapter(tmp_path / "adapter", base, target_modules=PROJECTIONS)
    assert error_with(llm, model, adapter) < 1e-3 < error_with(llm, model, None)
    with pytest.raises(ValueError, match="kv_b_proj"):
        error_with(llm, *save_adapter(tmp_path / "absorbed", base, target_modules=["kv_b_proj"]))


@pytest.mark.extended
def test_a_sharded_checkpoint_gives_the_same_bits(saved, tmp_path, make_llm):
    llm = make_llm(saved[0], **CHUNKED, **layout(2))
    llm.save_sharded_state(tmp_path)
    again = make_llm(tmp_path, load_format="sharded_state", **CHUNKED, **layout(2))
    assert scored(again, PROMPT) == scored(llm, PROMPT)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"kv_lora_rank": 40, "qk_rope_head_dim": 8}, {}, "values of 40 channels"),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 128}, {}, "keys of 640 channels .* up to 576"),
        ({"qk_nope_head_dim": 0}, {}, "qk_nope_head_dim 0"),
        ({"scoring_func": "softmax"}, {}, "scoring_func 'softmax'"),
        ({"moe_layer_freq": 2}, {}, "moe_layer_freq 2"),
        ({"is_causal": False}, {}, "is_causal False"),
        ({}, layout(3), "the 4 attention heads. It may be 1, 2, 4 for"),
        ({}, {"attention_backend": "torch"}, "neither latent nor sparse attention"),
    ],
)
def test_what_cannot_run_is_refused_by_name(changes, options, message, tmp_path, make_llm):
    AutoConfig.for_model("deepseek_v3", **DEEPSEEK | changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_llm(tmp_path, load_format="dummy", **options)
