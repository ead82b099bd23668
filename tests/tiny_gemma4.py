"""Small random Gemma 4 and Muse models, saved by transformers."""

import copy

import transformers

from tests import tiny

WINDOWED, FULL = "sliding_attention", "full_attention"
SIZES = tiny.LLAMA | {"rms_norm_eps": 1e-2, "pad_token_id": 0, "sliding_window": 21}


def layers(pattern):
    kinds = [{"w": WINDOWED, "F": FULL}[letter] for letter in pattern]
    return {"layer_types": kinds, "num_hidden_layers": len(kinds)}


GEMMA = SIZES | layers("wF") | {"global_head_dim": 32, "final_logit_softcapping": 3.0}
GEMMA["rope_parameters"] = {
    WINDOWED: {"rope_type": "default", "rope_theta": 40.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0},
}
LARGE = GEMMA | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
DENSE = LARGE | {"hidden_size_per_layer_input": 0}
EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 3}
SHARING = layers("wFwFwF") | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": tiny.VOCABULARY}
MUSE = SIZES | layers("wFw") | {"layer_rope_theta": [300.0, 0, 300.0], "post_norm_eps": 0.1}
MUSE |= {"rope_parameters": {"rope_type": "default", "rope_theta": 300.0}, "attention_bias": True}
MUSE |= {"qk_scale_factor": 1.7, "output_multiplier": 0.6, "final_logit_softcapping": 3.0}

# A name's first word is the model type.
FAMILIES = {
    "gemma4_text dense": DENSE | {"global_head_dim": 512, "attention_bias": True},
    "gemma4_text experts": DENSE | EXPERTS | {"moe_intermediate_size": 40},
    "gemma4_text small": GEMMA | SHARING | PER_LAYER,
    "gemma4_unified_text": LARGE | SHARING | {"tie_word_embeddings": False},
    "muse_glimmer": {
        "text_config": MUSE,
        "vision_config": {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
        | {"num_hidden_layers": 2, "patch_size": 4, "pos_emb_height": 3, "pos_emb_width": 3},
        "out_hidden_size": 128,
        "projector_hidden_size": 24,
        "image_token_id": 300,
        "video_token_id": 301,
    },
}


def config_of(name, **changes):
    values = copy.deepcopy(FAMILIES[name] | changes)
    return transformers.AutoConfig.for_model(name.split()[0], **values)


def save(folder, name, **changes):
    return save_config(folder, config_of(name, **changes))


def save_config(folder, config, **saving):
    """Also perturbs what transformers keeps in buffers, and starts as ones or as no bound."""
    auto = transformers.AutoModelForCausalLM
    if config is not config.get_text_config():
        auto = transformers.AutoModelForImageTextToText
    model = tiny.save_model(folder, config, auto, **saving)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "std_scale", "put_max")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("std_bias", "put_min")):
            tensor.uniform_(-1.5, -0.5)
        elif name.endswith("self_attn.q_norm.weight"):  # Scores have no other scale.
            tensor.mul_(2 * len(tensor) ** -0.5)
    model.save_pretrained(folder, **saving)
    return model
