"""Every dense family against transformers, on small random models with uncommon settings."""

import random

import pytest
from transformers import AutoConfig

from tests import tiny
from tests.tiny_vision import MINISTRAL3

SIZES = {key: value for key, value in tiny.LLAMA.items() if key != "head_dim"}
WIDE = SIZES | {"hidden_size": 96, "pad_token_id": 0}  # For families with no head_dim.
UNGROUPED = {key: value for key, value in WIDE.items() if key != "num_key_value_heads"}
LLAMA = tiny.LLAMA | {"rope_theta": 300.0, "rms_norm_eps": 1e-2, "pad_token_id": 0}
MIXED = {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA2 = LLAMA | MIXED | {"query_pre_attn_scalar": 9, "final_logit_softcapping": 3.0}
GEMMA3 = GEMMA2 | {"rope_local_base_freq": 40, "rope_scaling": {"rope_type": "linear", "factor": 3}}
GPT2 = UNGROUPED | {"n_inner": 56, "layer_norm_epsilon": 1e-2}
FALCON = UNGROUPED | {"ffn_hidden_size": 56, "layer_norm_epsilon": 1e-2, "rope_theta": 300.0}
FALCON_40B = FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}
OPT = UNGROUPED | {"ffn_dim": 56}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}

# A name's first word is the model type.
FAMILIES = {
    "llama": LLAMA | {"tie_word_embeddings": True, "hidden_act": "gelu"},
    "llama biases": LLAMA | {"attention_bias": True, "mlp_bias": True, "head_dim": 192},
    "mistral": LLAMA | {"sliding_window": 21},
    "ministral3": MINISTRAL3 | {"sliding_window": 40},
    "qwen2": LLAMA | QWEN_WINDOW,
    "qwen3": LLAMA | QWEN_WINDOW | {"attention_bias": True, "tie_word_embeddings": True},
    "granite": LLAMA
    | {"embedding_multiplier": 3, "attention_multiplier": 0.1, "residual_multiplier": 0.4}
    | {"logits_scaling": 2.5, "attention_bias": True, "mlp_bias": True},
    "gemma": LLAMA | {"attention_bias": True, "head_dim": 256},
    "gemma2": GEMMA2 | {"attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA3,
    "phi": WIDE | {"partial_rotary_factor": 0.4, "layer_norm_eps": 1e-2, "rope_theta": 300.0},
    "phi3": WIDE | {"partial_rotary_factor": 0.75, "sliding_window": 21, "rms_norm_eps": 1e-2},
    "gpt2": GPT2 | {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": GPT2,
    "gpt_bigcode many heads": GPT2 | {"multi_query": False, "scale_attn_weights": False},
    "starcoder2": WIDE | {"sliding_window": 21, "norm_epsilon": 1e-2, "rope_theta": 300.0},
    "starcoder2 no bias": WIDE | {"use_bias": False, "tie_word_embeddings": False},
    "gpt_neox": UNGROUPED | {"rotary_pct": 0.5, "rotary_emb_base": 300, "layer_norm_eps": 1e-2},
    "gpt_neox in turn": UNGROUPED | {"use_parallel_residual": False, "attention_bias": False},
    "falcon 7b": FALCON,
    "falcon 40b": FALCON_40B | {"bias": True},
    "falcon 11b": FALCON_40B | {"num_ln_in_parallel_attn": 1, "tie_word_embeddings": False},
    "falcon rw": FALCON | {"alibi": True, "multi_query": False, "parallel_attn": False},
    "opt": OPT,
    "opt 350m": OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 40},
    "opt bare": OPT
    | {"_remove_final_layer_norm": True, "enable_bias": False}
    | {"layer_norm_elementwise_affine": False, "activation_function": "gelu"},
}
CHUNKED = {"dtype": "float32", "max_num_batched_tokens": 24}


def scored(llm, prompts):
    outputs = tiny.generate(llm, prompts, seed=1, logprobs=2, prompt_logprobs=2, max_tokens=6)
    return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs]


@pytest.mark.parametrize("name", FAMILIES)
def test_matches_transformers_and_itself_in_any_batch(name, tmp_path, make_llm):
    model = tiny.save_model(tmp_path, AutoConfig.for_model(name.split()[0], **FAMILIES[name]))
    rng = random.Random(0)
    llm = make_llm(tmp_path, **CHUNKED)
    tiny.assert_matches_transformers(llm, model, tiny.random_prompt(rng, 75))

    prompts = [tiny.random_prompt(rng, length) for length in (50, 1, 19)]
    alone = make_llm(tmp_path, dtype="float32", enforce_eager=True)
    assert scored(llm, prompts) == [scored(alone, prompt)[0] for prompt in prompts]


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize("name", ["gemma3", "gpt_neox"])
def test_both_spellings_on_disk(name, original, tmp_path, make_llm):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    beside_vision = {
        "text_config": GEMMA3 | {"final_logit_softcapping": None},
        "vision_config": vision | {"num_attention_heads": 1, "image_size": 32},
        "mm_tokens_per_image": 4,
    }
    config = AutoConfig.for_model(name, **FAMILIES.get(name, beside_vision))
    model = tiny.save_model(tmp_path, config, save_original_format=original)
    prompt = tiny.random_prompt(random.Random(0), 40)
    tiny.assert_matches_transformers(make_llm(tmp_path, **CHUNKED), model, prompt)


@pytest.mark.parametrize("name", ["Exaone", "InternLM3", "IQuestCoder"])
def test_llamas_that_are_published_with_code_of_their_own(name, tmp_path, make_llm):
    model = tiny.save_model(tmp_path, AutoConfig.for_model(name.lower(), **LLAMA))
    published = {"architectures": [f"{name}ForCausalLM"], "auto_map": {"AutoModel": "own.Own"}}
    llm = make_llm(tmp_path, hf_overrides=published, **CHUNKED)
    tiny.assert_matches_transformers(llm, model, tiny.random_prompt(random.Random(0), 30), 2)
