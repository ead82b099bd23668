"""The families with recurrent layers against transformers, on small random models."""

import json
import random

import peft
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny, tiny_hybrids
from tests.executor.test_layouts import layout
from tests.frontend.inputs.test_lora import error_with, save_adapter
from tests.models.test_experts import assert_same_in_any_batch
from tests.models.test_families import CHUNKED, scored
from tests.ops.harness import GPU_BACKENDS
from tests.tiny_hybrids import FAMILIES, save

pytestmark = [
    pytest.mark.usefixtures("threaded_ranks"),
    pytest.mark.filterwarnings("ignore:::peft"),
]

PROMPT = tiny.random_prompt(random.Random(0), 75)
SMALL = {"max_num_seqs": 2, "num_gpu_blocks_override": 64}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
WRAPPED = {
    "qwen3_5": ("qwen3_5_text", QWEN_TOWER | {"out_hidden_size": 48}),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER | {"out_hidden_size": 48}),
    "lfm2_vl": ("lfm2", SIGLIP | {"num_attention_heads": 2}),
}


def assert_matches(llm, model, prompt=PROMPT, max_tokens=6):
    tiny.assert_matches_transformers(llm, model, prompt, max_tokens, tolerance=1e-3)


def save_wrapped(folder, name, original=True, **changes):
    inner, tower = WRAPPED[name]
    text = FAMILIES[inner] | changes
    tower = tower | ({"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in tower else {})
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    config = AutoConfig.for_model(name, text_config=text | tied, vision_config=tower, **tied)
    return tiny_hybrids.save_config(
        folder, config, AutoModelForImageTextToText, save_original_format=original
    )


def edit_config(folder, *removed, **added):
    path = folder / "config.json"
    values = {key: v for key, v in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(values | added))


def add_tensors(folder, *names):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(2) for name in names}, path)


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_and_itself_in_any_batch(name, tmp_path, make_llm):
    model = save(tmp_path, name)
    llm = make_llm(tmp_path, **CHUNKED)
    assert_matches(llm, model)
    assert_same_in_any_batch(llm)


@pytest.mark.parametrize("name", FAMILIES)
def test_on_several_ranks_under_transformers_own_names(name, tmp_path, make_llm):
    model = save(tmp_path, name, original=False)
    assert_matches(make_llm(tmp_path, **CHUNKED, **layout(2, 2)), model)


@pytest.mark.parametrize(
    ("name", "shards", "stages"),
    [
        ("qwen3_5_text", 6, 1),
        ("qwen3_next", 6, 1),
        ("nemotron_h latent", 6, 1),
        ("nemotron_h", 1, 5),
        ("lfm2", 6, 1),
    ],
)
def test_more_ranks_than_groups_and_a_stage_for_each_layer(
    name, shards, stages, tmp_path, make_llm
):
    model = save(tmp_path, name)
    llm = make_llm(tmp_path, **CHUNKED, **layout(shards, stages))
    assert_matches(llm, model, tiny.random_prompt(random.Random(0), 30), 2)


def test_a_group_that_ranks_share_is_normalised_alike_in_any_batch(tmp_path, make_llm):
    save(tmp_path, "granitemoehybrid")
    assert_same_in_any_batch(make_llm(tmp_path, **CHUNKED, **layout(2)))


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", FAMILIES)
def test_on_a_gpu(name, tmp_path, make_llm):
    model = save(tmp_path, name)
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(tmp_path, device=gpu.device, **CHUNKED, **SMALL)
        assert_matches(llm, model, tiny.random_prompt(random.Random(0), 27), 3)


@pytest.mark.gpu
@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid dense", "lfm2"])
def test_bfloat16_on_a_gpu_strays_no_further_than_in_transformers(name, tmp_path, make_llm):
    assert_bfloat16_strays_little(make_llm, tmp_path, save(tmp_path, name))


def assert_bfloat16_strays_little(make_llm, folder, model):
    tokens = PROMPT["prompt_token_ids"][:27]
    with GPU_BACKENDS[0].selected() as gpu:
        llm = make_llm(folder, device=gpu.device, **CHUNKED | SMALL | {"dtype": "bfloat16"})
        scoring = {"prompt_logprobs": 9, "logprobs": 9, "max_tokens": 3, "ignore_eos": True}
        (output,) = tiny.generate(llm, {"prompt_token_ids": tokens}, **scoring)
    halved = type(model).from_pretrained(folder, dtype=torch.bfloat16)
    exact, rounded = (tiny.reference_logprobs(each, tokens) for each in (model, halved))
    assert tiny.logprob_errors(output, model).mean() < 1.5 * (exact - rounded).abs().mean()


@pytest.mark.parametrize("name", WRAPPED)
def test_the_text_model_beside_a_vision_tower(name, tmp_path, make_llm):
    model = save_wrapped(tmp_path, name)
    llm = make_llm(tmp_path, **CHUNKED)
    assert_matches(llm, model)
    with pytest.raises(ValueError, match=r"takes no|has no preprocessor_config"):
        tiny.generate(llm, PROMPT | {"multi_modal_data": {"image": Image.new("RGB", (32, 32))}})


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_one_saved_without_its_head_embeds(name, tmp_path, make_llm):
    model = (save_wrapped if name in WRAPPED else save)(tmp_path / "whole", name).model
    model.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT["prompt_token_ids"]])).last_hidden_state[0, -1]
    (output,) = make_llm(tmp_path, **CHUNKED).embed(PROMPT, use_tqdm=False)
    found = torch.tensor(output.outputs.embedding)
    torch.testing.assert_close(found, expected / expected.norm(), atol=1e-5, rtol=0)


def test_only_the_text_config_may_name_the_end_token(tmp_path, make_llm):
    model = save_wrapped(tmp_path, "qwen3_5")
    (tmp_path / "generation_config.json").unlink()
    first = int(tiny.reference_logprobs(model, PROMPT["prompt_token_ids"])[-1].argmax())
    llm = make_llm(tmp_path, hf_overrides={"text_config": {"eos_token_id": first}}, **CHUNKED)
    (output,) = tiny.generate(llm, PROMPT, temperature=0)
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([first], "stop")


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "nemotron_h"])
def test_a_prediction_head_is_skipped_and_nothing_else(name, tmp_path, make_llm):
    model = save(tmp_path, name)
    add_tensors(tmp_path, "mtp.fc.weight", "mtp.layers.0.mlp.experts.down_proj")
    assert_matches(make_llm(tmp_path, **CHUNKED), model, max_tokens=1)
    add_tensors(tmp_path, "model.layers.0.conv1d.bias")
    with pytest.raises(ValueError, match=r"does not use, such as model\.layers\.0\.conv1d\.bias"):
        make_llm(tmp_path)


INTERVAL = {"full_attention_interval": 2, "partial_rotary_factor": 0.5, "rope_theta": 300.0}


@pytest.mark.parametrize(
    ("name", "removed", "added"),
    [
        ("qwen3_next", ["layer_types", "rope_parameters"], INTERVAL | {"rope_scaling": None}),
        (
            "nemotron_h",
            ["layers_block_type"],
            {"hybrid_override_pattern": "M-*EM", "num_hidden_layers": 5, "rope_theta": 10000}
            | {"time_step_limit": [0.0, float("inf")], "partial_rotary_factor": 1.0}
            | {"auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}},
        ),
        (
            "granitemoehybrid",
            ["rope_parameters", "time_step_limit"],
            {"layer_types": ["mamba", "attention", "mamba"], "rope_scaling": None},
        ),
        (
            "lfm2",
            ["layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"],
            {"full_attn_idxs": [1], "block_ff_dim": 72, "rope_theta": 300.0, "tie_embedding": True},
        ),
    ],
)
def test_a_config_as_its_publisher_spells_it(name, removed, added, tmp_path, make_llm):
    model = save(tmp_path, name)
    edit_config(tmp_path, *removed, **added)
    assert_matches(make_llm(tmp_path, **CHUNKED), model, max_tokens=1)


def test_a_config_that_is_written_anew_loads_again(tmp_path, make_llm):
    """transformers has a spelling of its own for the infinite time_step_limit."""
    save(tmp_path, "nemotron_h")
    llm = make_llm(tmp_path, hf_overrides={"routed_scaling_factor": 2.0}, **CHUNKED)
    llm.save_sharded_state(tmp_path / "saved")
    again = make_llm(tmp_path / "saved", load_format="sharded_state", **CHUNKED)
    assert scored(again, PROMPT) == scored(llm, PROMPT)


@pytest.mark.parametrize(
    ("name", "shards"),
    [
        ("qwen3_5_text", 1),
        ("qwen3_next", 2),
        ("nemotron_h latent", 2),
        ("lfm2", 2),
        ("granitemoehybrid dense", 2),
    ],
)
def test_adapters_of_every_projection_match_peft(name, shards, tmp_path, make_llm, monkeypatch):
    # PEFT refuses Mamba's out_proj, as a fused kernel would bypass it. None runs on a CPU.
    monkeypatch.setattr(peft.tuners.tuners_utils, "_check_lora_target_modules_mamba", lambda *_: 0)
    base = save(tmp_path, name)
    model, adapter = save_adapter(tmp_path / "adapter", base)
    llm = make_llm(tmp_path, enable_lora=True, **CHUNKED, **layout(shards, shards))
    assert error_with(llm, model, adapter) < 1e-3 < error_with(llm, model, None)


def test_an_adapter_that_also_changes_the_vision_tower(tmp_path, make_llm):
    base = save_wrapped(tmp_path, "qwen3_5")
    llm = make_llm(tmp_path, enable_lora=True, **CHUNKED)
    assert (
        error_with(llm, *save_adapter(tmp_path / "all", base, target_modules="all-linear")) < 1e-3
    )
    with pytest.raises(ValueError, match="changes only parts of the model that take no adapter"):
        error_with(llm, *save_adapter(tmp_path / "tower", base, target_modules=["linear_fc1"]))


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("qwen3_next", {"linear_num_value_heads": 5}, {}, "5 value heads .* share 2 key heads"),
        ("qwen3_next", {"linear_key_head_dim": 512}, {}, "state of 512 x 16"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, {}, "layer_types 'sliding"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, {}, "output_gate_type 'sigmoid'"),
        ("lfm2", {"conv_L_cache": 5}, {}, "convolution over 5 tokens"),
        ("lfm2_moe", {"layer_types": None}, {}, "one of full_attention, conv for each layer"),
        ("nemotron_h", {"n_group": 5}, {}, "n_group 5"),
        ("nemotron_h", {"n_group": 6}, {}, "topk_group 1"),
        ("nemotron_h", {"n_groups": 0}, {}, "cannot share 0 Mamba groups"),
        ("nemotron_h", {"time_step_limit": [1.0, 0.5]}, {}, "time_step_limit"),
        ("nemotron_h", {}, layout(3), "the 2 Mamba groups .* It may be 1, 2, 6 for"),
        ("nemotron_h", {"moe_latent_size": 8}, layout(2), "latent projection. It may be 1 for"),
        ("qwen3_next", {}, layout(4), "the 6 value heads. It may be 1, 2, 6 for"),
        ("qwen3_next", {}, layout(2) | {"quantization": "int4"}, "48 outputs .* groups of 32"),
    ],
)
def test_what_cannot_run_is_refused_with_the_numbers(
    name, changes, options, message, tmp_path, make_llm
):
    tiny_hybrids.config_of(name, **changes).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        make_llm(tmp_path, load_format="dummy", **options)
