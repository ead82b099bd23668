import json
import random
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from octavo import ModelRegistry
from octavo.core.options import ModelOptions
from octavo.models.config.hf import read_config
from octavo.weights.repository import Repository
from tests import tiny

PROMPT = tiny.random_prompt(random.Random(0), 30)
TABLE = "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_shards_are_found_by_their_index_alone(make_llm, tmp_path):
    model = tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA), max_shard_size="60KB")
    save_file({"tok_embeddings.weight": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    tiny.assert_matches_transformers(make_llm(tmp_path, dtype="float32"), model, PROMPT)
    shard = sorted(tmp_path.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(ValueError, match=f"lacks {shard.name}"):
        make_llm(tmp_path)


def test_bin_files_load_as_weights_only(make_llm, tmp_path):
    model = tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA, tie_word_embeddings=True))
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    tiny.assert_matches_transformers(make_llm(tmp_path, dtype="float32"), model, PROMPT)
    with pytest.raises(ValueError, match=r"has no model\.safetensors"):
        make_llm(tmp_path, load_format="safetensors")
    torch.save({"x": random.Random()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="more than tensors"):
        make_llm(tmp_path)


def test_a_tied_head_that_is_stored_and_differs_is_not_ignored(make_llm, folder):
    edit_config(folder, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        make_llm(folder)
    make_llm(folder, hf_overrides={"tie_word_embeddings": False})


def test_a_tied_head_is_compared_with_a_table_that_has_no_prefix(make_llm, folder):
    edit_config(folder, tie_word_embeddings=True)
    edit_tensors(folder, lambda t: t.update({"embed_tokens.weight": t.pop(TABLE)}))
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        make_llm(folder)


def test_a_tied_table_that_is_stored_only_as_the_head(make_llm, tmp_path, threaded_ranks):
    model = tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA, tie_word_embeddings=True))
    (expected,) = make_llm(tmp_path, runner="pooling").embed(PROMPT)
    edit_tensors(tmp_path, lambda t: t.update({"lm_head.weight": t.pop(TABLE)}))
    for options in {}, {"pipeline_parallel_size": 2}, {"model_impl": "transformers"}:
        llm = make_llm(tmp_path, dtype="float32", **options)
        tiny.assert_matches_transformers(llm, model, PROMPT)
    assert make_llm(tmp_path, runner="pooling").embed(PROMPT)[0].outputs == expected.outputs


def test_a_git_lfs_pointer(make_llm, folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        make_llm(folder)


def test_the_older_spelling_of_rope(make_llm, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    model = tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA, rope_parameters=rope))
    tiny.assert_matches_transformers(make_llm(tmp_path, dtype="float32"), model, PROMPT)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    text = json.dumps(config | {"rope_theta": 50, "rope_scaling": None}, indent=1)
    (tmp_path / "config.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    tiny.assert_matches_transformers(make_llm(tmp_path, dtype="float32"), model, PROMPT)


def test_dummy_weights_need_only_a_config(make_llm, folder):
    (folder / "model.safetensors").unlink()
    llm = make_llm(folder, load_format="dummy")
    assert len(tiny.generate(llm, PROMPT, ignore_eos=True)[0].outputs[0].token_ids) == 16


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop("model.norm.weight"), "no tensor model.norm.weight"),
        (lambda t: t.update({"model.norm.bias": torch.ones(48)}), "not use.*model.norm.bias"),
        (lambda t: t.update({"model.norm.weight": torch.ones(4)}), r"shape \[4\].*\[48\]"),
        (lambda t: t.update({"lm_head.weight": torch.ones(211, 48).char()}), "lm_head.*int8"),
    ],
)
def test_a_wrong_tensor_is_named(make_llm, folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=message):
        make_llm(folder)


@pytest.mark.parametrize("kept", [0, 100, -100])
def test_a_truncated_file(make_llm, folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        make_llm(folder)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"architectures": ["ViTModel"], "model_type": "vit"}, {}, "ViTModel"),
        ({"model_type": "unheard-of"}, {}, "unheard-of"),
        ({"architectures": ["GPT2LMHeadModel"]}, {}, "n_inner, which a llama config lacks"),
        ({"num_hidden_layers": 0}, {}, "num_hidden_layers 0"),
        ({"max_position_embeddings": -1}, {}, "positive max_position_embeddings"),
        ({"head_dim": 24}, {"attention_backend": "native"}, "up to 512, not 24"),
        ({"intermediate_size": 2**40}, {}, r"weights of .* need .* GiB.* is free"),
        ({}, {"kv_cache_memory_bytes": 2**50}, "KV cache of .* does not fit"),
        ({}, {"kv_cache_memory_bytes": 100}, "needs at least 4096 bytes"),
        ({}, {"max_model_len": 513}, "513.*512"),
        ({}, {"quantization": "nonesuch"}, "nonesuch"),
    ],
)
def test_what_the_config_tells_is_refused_before_the_weights_are_sought(
    make_llm, folder, config, options, message
):
    (folder / "model.safetensors").unlink()
    edit_config(folder, **config)
    with pytest.raises(ValueError, match=message):
        make_llm(folder, **options)


def test_a_path_or_a_tokenizer_that_is_not_there(make_llm, tmp_path):
    with pytest.raises(ValueError, match="neither a folder nor a Hub id"):
        make_llm(tmp_path / "absent")
    with pytest.raises(ValueError, match=r"no config\.json"):
        make_llm(tmp_path)
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        make_llm(skip_tokenizer_init=False)


@pytest.mark.parametrize("values", [{"eos_token_id": "2"}, {"top_p": 0}])
def test_a_bad_generation_config_is_named(make_llm, folder, values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    with pytest.raises(ValueError, match=rf"generation_config\.json.*{next(iter(values))}"):
        make_llm(folder)


def test_generation_config_gives_eos_ids_and_defaults(make_llm, folder):
    values = {"eos_token_id": [5, 6], "temperature": 0.5, "top_k": 3, "max_new_tokens": 4}
    (folder / "generation_config.json").write_text(json.dumps(values))
    llm = make_llm(folder)
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.top_k, defaults.max_tokens) == (0.5, 3, 4)
    assert len(llm.generate(PROMPT)[0].outputs[0].token_ids) == 4
    for eos in 5, 6:
        assert tiny.generate(llm, PROMPT, logit_bias={eos: 100})[0].outputs[0].token_ids == [eos]


def test_an_override_that_nothing_would_read_is_refused(make_llm, tiny_llava):
    with pytest.raises(ValueError, match="no num_hiden_layers; did you mean num_hidden_layers"):
        make_llm(hf_overrides={"num_hiden_layers": 1})
    with pytest.raises(ValueError, match=r"no rms_norm_eps; .* move it into text_config"):
        make_llm(tiny_llava, hf_overrides={"rms_norm_eps": 0.1})
    with pytest.raises(ValueError, match="did you mean rms_norm_eps"):
        make_llm(tiny_llava, hf_overrides={"text_config": {"rms_norm_esp": 0.1}})
    make_llm(tiny_llava, hf_overrides={"text_config": {"rms_norm_eps": 0.1}})
    make_llm(hf_overrides={"sliding_window": 20, "torch_dtype": "float16"})


@pytest.mark.parametrize("shards_first", [True, False])
def test_of_two_saves_in_one_folder_transformers_choice_is_read(make_llm, tmp_path, shards_first):
    old, new = tmp_path / "old", tmp_path / "new"
    tiny.save_model(old, LlamaConfig(**tiny.LLAMA), max_shard_size="60KB")
    tiny.save_model(new, LlamaConfig(**tiny.LLAMA))
    edit_tensors(new, lambda tensors: tensors[TABLE].mul_(2))
    shutil.copytree(old, new, dirs_exist_ok=True)
    if shards_first:
        edit_config(new, transformers_weights="model.safetensors.index.json")
    model = AutoModelForCausalLM.from_pretrained(new)
    tiny.assert_matches_transformers(make_llm(new, dtype="float32"), model, PROMPT)


@pytest.mark.parametrize("named", [None, [], ["FSDPLlamaForCausalLM"]], ids=str)
def test_architectures_that_are_missing_or_wrapped(make_llm, folder, named):
    model = AutoModelForCausalLM.from_pretrained(folder)
    edit_config(folder, architectures=named)
    llm = make_llm(folder, dtype="float32", model_impl="octavo")
    tiny.assert_matches_transformers(llm, model, PROMPT)


def test_each_family_is_found_by_its_model_type_alone(tmp_path):
    for name in ModelRegistry.get_supported_archs():
        if name != "BartModel" and hasattr(transformers, name):
            kind = getattr(transformers, name).config_class.model_type
            (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
            assert read_config(Repository(ModelOptions(str(tmp_path)))).architectures == [name]
