"""RoPE scalings, sliding windows, and settings that are refused."""

import json
import random

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from octavo.core.cache_spec import FullCache, WindowCache
from tests import tiny
from tests.models.test_families import CHUNKED, FAMILIES, GEMMA3, LLAMA, WIDE
from tests.runner.test_rotary import assert_generates_as_transformers

ORIGINAL = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1.0, 1.1] * 4, "long_factor": [1.5 + i for i in range(8)]}
SCALINGS = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "yarn": {"factor": 3.0, "beta_fast": 4.0, "beta_slow": 0.5, **ORIGINAL},
    "llama3": {"factor": 3.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    "longrope": {"factor": 3.0, **FACTORS, **ORIGINAL},
}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    """A Llama of 32 positions, whose base is not the default."""
    folder = tmp_path_factory.mktemp("short")
    tiny.save_model(
        folder, AutoConfig.for_model("llama", **LLAMA | {"max_position_embeddings": 32})
    )
    return folder


def scaled(folder, parameters):
    parameters = parameters | {"rope_theta": 300.0}
    return AutoModelForCausalLM.from_pretrained(folder, rope_parameters=parameters)


def assert_matches_at_full_length(llm, model, length):
    assert llm.requests.limits.max_length == length
    prompt = tiny.random_prompt(random.Random(0), length - 12)
    assert_generates_as_transformers(llm, model, prompt, max_tokens=12)


@pytest.mark.parametrize("way", ["old file", "new file", "rope_scaling", "hf_overrides"])
@pytest.mark.parametrize("kind", SCALINGS)
def test_scalings(kind, way, short, tmp_path, make_llm):
    scaling = {"rope_type": kind, **SCALINGS[kind]}
    model, options = scaled(short, scaling), {}
    values = json.loads((short / "config.json").read_text())
    if way == "old file":
        del values["rope_parameters"]
        values |= {"rope_theta": 300, "rope_scaling": {"type": kind, **SCALINGS[kind]}}
    elif way == "new file":
        values["rope_parameters"] |= scaling
    else:
        options = {way: scaling if way == "rope_scaling" else {"rope_scaling": scaling}}
    (tmp_path / "config.json").write_text(json.dumps(values))
    (tmp_path / "model.safetensors").symlink_to(short / "model.safetensors")
    assert_matches_at_full_length(make_llm(tmp_path, **options, **CHUNKED), model, 96)


def test_a_base_given_at_launch_replaces_the_files(short, make_llm):
    parameters = {"rope_type": "default", "rope_theta": 7.0}
    model = AutoModelForCausalLM.from_pretrained(short, rope_parameters=parameters)
    llm = make_llm(short, hf_overrides={"rope_theta": 7.0}, **CHUNKED)
    assert_matches_at_full_length(llm, model, 32)


def test_phi3_states_its_scaled_length(tmp_path, make_llm):
    rope = {"max_position_embeddings": 80, "rope_scaling": {"type": "su", **FACTORS}, **ORIGINAL}
    model = tiny.save_model(tmp_path, AutoConfig.for_model("phi3", **WIDE | rope))
    assert_matches_at_full_length(make_llm(tmp_path, **CHUNKED), model, 80)


def test_gemma3_stretches_only_its_full_layers(tmp_path, make_llm):
    settings = GEMMA3 | {"max_position_embeddings": 48}
    tiny.save_model(tmp_path, AutoConfig.for_model("gemma3_text", **settings))
    scaling = {"rope_type": "linear", "factor": 6.0}
    config = AutoConfig.for_model("gemma3_text", **settings | {"rope_scaling": scaling})
    model = AutoModelForCausalLM.from_pretrained(tmp_path, config=config)
    assert_matches_at_full_length(make_llm(tmp_path, rope_scaling=scaling, **CHUNKED), model, 96)


def test_windows_free_their_pages_and_still_hit_the_prefix_cache(tmp_path, make_llm):
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    pattern = {"num_hidden_layers": 9, "layer_types": [*kinds, *kinds, "sliding_attention"]}
    model = tiny.save_model(tmp_path, AutoConfig.for_model("gemma3_text", **GEMMA3 | pattern))
    llm = make_llm(tmp_path, num_gpu_blocks_override=52, **CHUNKED)
    # Seven windowed layers go two to a group. Kept whole, 410 tokens would take 5 * 26 pages.
    assert llm.requests.limits.groups == (WindowCache(21),) * 4 + (FullCache(),)
    prompt = tiny.random_prompt(random.Random(0), 400)
    scoring = {"temperature": 0, "logprobs": 3, "prompt_logprobs": 3, "ignore_eos": True}
    first, again = (tiny.generate(llm, prompt, max_tokens=10, **scoring)[0] for _ in range(2))
    assert tiny.logprob_errors(first, model).max() < 2e-3
    assert again.num_cached_tokens == 399
    assert again.outputs == first.outputs


@pytest.mark.parametrize(
    ("family", "overrides", "named"),
    [
        ("llama", {"rope_scaling": {"rope_type": "spiral"}}, "rope_type 'spiral'"),
        ("llama", {"rope_scaling": {"factor": 2}}, "rope_type"),
        ("llama", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 0}}, "factor"),
        ("llama", {"rope_parameters": {"long_mscale": 1.2}}, "long_mscale"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("gpt2", {"rope_scaling": {"rope_type": "linear", "factor": 2}}, "no rotary"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm"),
        ("mistral", {"is_causal": False}, "is_causal"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen3", {"layer_types": ["chunked_attention", "full_attention"]}, "layer_types"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(family, overrides, named, tmp_path, make_llm):
    config = AutoConfig.for_model(family, **FAMILIES[family])
    config.architectures = [AutoModelForCausalLM._model_mapping[type(config)].__name__]
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=named):
        make_llm(tmp_path, hf_overrides=overrides, load_format="dummy")
