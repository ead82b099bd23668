"""Families that Octavo does not have, run through transformers' modules."""

import random

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from octavo.core.options import ModelOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.weights.repository import Repository
from tests import tiny
from tests.models.test_experts import FAMILIES as WITH_EXPERTS
from tests.models.test_families import CHUNKED, FAMILIES, LLAMA, UNGROUPED, WIDE, scored
from tests.ops.harness import Cpu

CLAMPED = {"num_local_experts": 4, "rotary_dim": 8, "shared_intermediate_size": 24}
"""For a family whose experts clamp their gates, which our kernel does not."""
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
LATENT = {"num_key_value_heads": 6, "q_lora_rank": 8, "n_group": 1, "topk_group": 1}
CHUNKS = LLAMA | {"attention_chunk_size": 40, "attn_temperature_tuning": False}
CHUNKS |= {"num_local_experts": 2, "intermediate_size_mlp": 24}
NEO = {"attention_types": [[["global"], 2]]}
OTHERS = {
    "olmo2": LLAMA | {"sliding_window": 9},  # Which this family does not read.
    "cohere2": WIDE | {"logit_scale": 0.3, "sliding_window": 21, "sliding_window_pattern": 2},
    "olmoe": WIDE | {"num_experts": 4, "num_experts_per_tok": 2},
    "phimoe": WIDE | {"num_local_experts": 4},  # These three have names of their own on disk.
    "granitemoeshared": WIDE | {"num_local_experts": 4, "shared_intermediate_size": 24},
    "ernie4_5_moe": LLAMA | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 24},
    "minimax_m3_vl_text": LLAMA | CLAMPED,
    "deepseek_v2": WIDE | EXPERTS | LATENT | {"first_k_dense_replace": 1},  # Narrower values.
    "sarvam_moe": LLAMA | EXPERTS | {"num_experts": 4},  # transformers splits its tensors.
    "granite_swa": LLAMA | {"sliding_window": 9},  # Sinks.
    "ctrl": UNGROUPED | {"dff": 56},  # A tied head with a bias.
    "gptj": WIDE | {"rotary_dim": 8},
    "stablelm": WIDE | {"use_qkv_bias": True, "qk_layernorm": True},
}


@pytest.mark.parametrize("name", [*OTHERS, "gemma2", "opt 350m"])
def test_matches_transformers(name, tmp_path, make_llm):
    config = AutoConfig.for_model(name.split()[0], **(OTHERS | FAMILIES)[name])
    model = tiny.save_model(tmp_path, config)
    llm = make_llm(tmp_path, model_impl="auto" if name in OTHERS else "transformers", **CHUNKED)
    rng = random.Random(0)
    prompts = [tiny.random_prompt(rng, length) for length in (75, 1, 19)]
    for output in tiny.generate(llm, prompts, seed=1, logprobs=3, prompt_logprobs=3, max_tokens=6):
        assert tiny.logprob_errors(output, model).max() < 2e-3


@pytest.mark.parametrize("name", ["gpt2", "qwen2_moe"])
def test_quantising_reaches_what_it_does_in_our_own_family(name, tmp_path, make_llm):
    """Conv1D and experts, but not routers."""
    tiny.save_model(tmp_path, AutoConfig.for_model(name, **(FAMILIES | WITH_EXPERTS)[name]))
    prompt = tiny.random_prompt(random.Random(0), 20)

    def scores(**options):
        llm = make_llm(tmp_path, **CHUNKED, **options)
        (output,) = tiny.generate(llm, prompt, prompt_logprobs=0, max_tokens=1)
        return [next(iter(each.values())).logprob for each in output.prompt_logprobs[1:]]

    with Cpu("portable").selected():  # Which rounds the inputs of the int8 head least.
        ours = pytest.approx(scores(quantization="fp8"), abs=2e-3)
        assert scores(quantization="fp8", model_impl="transformers") == ours != scores()


@pytest.mark.parametrize("original", [True, False])
def test_a_sharded_checkpoint_has_the_tensors_that_transformers_keeps(original, tmp_path, make_llm):
    config = AutoConfig.for_model("minimax_m3_vl_text", **LLAMA | CLAMPED)
    tiny.save_model(tmp_path, config, save_original_format=original)
    llm, prompt = make_llm(tmp_path), tiny.random_prompt(random.Random(0), 9)
    llm.save_sharded_state(saved := tmp_path / "saved")
    assert scored(make_llm(saved, load_format="sharded_state"), prompt) == scored(llm, prompt)


def test_what_transformers_keeps_in_float32_is_not_rounded(tmp_path, monkeypatch):
    tiny.save_model(tmp_path, AutoConfig.for_model("deepseek_v3", **OTHERS["deepseek_v2"]))
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    repository = Repository(options := ModelOptions(str(tmp_path), model_impl="transformers"))
    model = build_model(read_config(repository), options)
    # As on a GPU.
    monkeypatch.setattr("octavo.models.fallback.layers.activation_dtype", lambda dtype, _: dtype)
    model.remaining.load(model.open_weights(repository, torch.bfloat16, torch.device("cpu")))
    ours = model.hf.state_dict()
    assert ours["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, rtol=0, atol=0)


def test_a_family_is_found_under_the_name_that_its_own_code_gave_it(tmp_path, make_llm):
    model = tiny.save_model(tmp_path, AutoConfig.for_model("phimoe", **OTHERS["phimoe"]))
    published = {"architectures": ["PhiMoEForCausalLM"], "auto_map": {"AutoModel": "own.Own"}}
    llm = make_llm(tmp_path, hf_overrides=published, **CHUNKED)
    tiny.assert_matches_transformers(llm, model, tiny.random_prompt(random.Random(0), 9), 1)


def test_it_refuses_to_quantise_what_it_cannot(tmp_path, make_llm):
    tiny.save_model(tmp_path, AutoConfig.for_model("minimax_m3_vl_text", **LLAMA | CLAMPED))
    with pytest.raises(ValueError, match=r"cannot quantise model\.layers\.\d\.mlp\.experts"):
        make_llm(tmp_path, quantization="int8")


def test_it_reads_cache_scales_and_drops_what_transformers_drops(tmp_path, make_llm):
    model = tiny.save_model(tmp_path, AutoConfig.for_model("gptj", **OTHERS["gptj"]))
    extra = {f"transformer.h.0.attn.{n}": torch.tensor(1e-4) for n in ("kv_scale", "masked_bias")}
    save_file(model.state_dict() | extra, tmp_path / "model.safetensors")
    prompt = tiny.random_prompt(random.Random(0), 9)
    tiny.assert_matches_transformers(make_llm(tmp_path, **CHUNKED), model, prompt, max_tokens=1)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        (
            "xglm",
            WIDE | {"ffn_dim": 56, "num_layers": 2},
            "does not use transformers' attention interface",
        ),
        ("bloom", {"hidden_size": 32, "n_head": 2, "vocab_size": 9}, "attention interface"),
        ("mamba", {"hidden_size": 16, "num_hidden_layers": 1, "vocab_size": 9}, "linear_attention"),
        ("doge", LLAMA, "edits its masks"),
        ("roberta", UNGROUPED | {"is_decoder": True}, "numbers its positions"),
        ("llama4_text", CHUNKS, "not plainly causal beyond max_model_len=40"),
        ("lfm2", WIDE | {"layer_types": ["conv", "full_attention"]}, "layers of the type 'conv'"),
    ],
)
def test_what_it_cannot_run_is_refused_with_the_reason(name, settings, reason, tmp_path, make_llm):
    tiny.save_model(tmp_path, AutoConfig.for_model(name, **settings))
    with pytest.raises(ValueError, match=reason):
        make_llm(tmp_path, model_impl="transformers")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModel": "own.Own"}}, "by code"),
        ({"architectures": ["GPTNeoForCausalLM"], "model_type": "gpt_neo"} | NEO, "interface"),
        ({"architectures": ["MptForCausalLM"], "model_type": "mpt"}, "attention interface"),
        ({"architectures": ["Llama4ForCausalLM"], "model_type": "llama4"}, "temperature_tuning"),
        ({"architectures": ["Olmo2ForSequenceClassification"], "model_type": "olmo2"}, "head"),
        ({"architectures": ["MPNetModel"], "model_type": "mpnet"}, "not a decoder"),
    ],
)
def test_it_does_not_stand_in_for_another_kind_of_model(overrides, reason, make_llm):
    with pytest.raises(ValueError, match=reason):
        make_llm(hf_overrides=overrides)


@pytest.mark.parametrize("mix", [lambda x: x.cumsum(1), lambda x: x - x.mean(1, keepdim=True)])
def test_a_model_that_mixes_tokens_is_refused(mix, tiny_llama, make_llm, monkeypatch):
    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.LlamaMLP.forward",
        lambda self, x: self.down_proj(mix(self.up_proj(x))),
    )
    with pytest.raises(ValueError, match="mixes tokens outside attention"):
        make_llm(tiny_llama, model_impl="transformers")


def test_attention_that_its_arguments_do_not_describe_is_refused(tiny_llama, make_llm, monkeypatch):
    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama,
        "eager_attention_forward",
        lambda module, query, *rest, **options: eager(module, query.tanh(), *rest, **options),
    )
    with pytest.raises(ValueError, match=r"layers\.0\.self_attn computes more than attention"):
        make_llm(tiny_llama, model_impl="transformers")
