"""Small random models with recurrent layers, saved by transformers."""

import torch
import transformers

from tests import tiny

SIZES = tiny.LLAMA | {"pad_token_id": 0}
ROTARY = {"rope_type": "default", "rope_theta": 300.0}
LINEAR, FULL = "linear_attention", "full_attention"

DELTA_NET = SIZES | {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
    "rms_norm_eps": 1e-2,
    "rope_parameters": ROTARY | {"partial_rotary_factor": 0.5},
}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5 = DELTA_NET | {"rope_parameters": DELTA_NET["rope_parameters"] | MROPE}
QWEN_EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
}
# With fewer heads of the indexer, many groups would tie at a score of exactly zero.
QWEN4 = (
    QWEN3_5
    | QWEN_EXPERTS
    | {"hc_count": 3, "hc_lowrank": 20, "output_gate_type": "sigmoid"}
    | {"indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 12}
    | {"ple_layer_ids": [1, 3], "ple_embed_dim": 64, "heads_per_ngram": 2}
    | {"ngram_vocab_size_base": 50, "make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 3}
)
NEMOTRON = {key: value for key, value in SIZES.items() if key != "num_hidden_layers"} | {
    "hybrid_override_pattern": "M-*EM",
    "mamba_num_heads": 12,
    "mamba_head_dim": 10,
    "ssm_state_size": 24,
    "n_groups": 2,
    "chunk_size": 16,
    "layer_norm_epsilon": 1e-2,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
    "moe_shared_expert_intermediate_size": 56,
    "routed_scaling_factor": 2.5,
}
WIDE = {key: value for key, value in SIZES.items() if key != "head_dim"} | {
    "hidden_size": 96,
    "num_hidden_layers": 3,
    "rope_parameters": ROTARY,
}
GRANITE = WIDE | {
    "layer_types": ["mamba", "attention", "mamba"],
    "mamba_n_heads": 12,
    "mamba_d_state": 24,
    "mamba_chunk_size": 16,
    "shared_intermediate_size": 56,
    "num_local_experts": 7,
    "num_experts_per_tok": 4,
    "embedding_multiplier": 3,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.5,
    "rms_norm_eps": 1e-2,
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
}
LFM2 = WIDE | {"layer_types": ["conv", FULL, "conv"], "norm_eps": 1e-2}

# A name's first word is the model type.
FAMILIES = {
    "qwen3_5_text": QWEN3_5 | {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_5_moe_text": QWEN3_5 | QWEN_EXPERTS | {"linear_conv_kernel_dim": 3},
    "qwen3_next": DELTA_NET | QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen4_moe_text": QWEN4,
    "nemotron_h": NEMOTRON | {"use_bias": True, "mlp_bias": True},
    "nemotron_h latent": NEMOTRON
    | {"moe_latent_size": 32, "n_group": 4, "topk_group": 2, "norm_topk_prob": False}
    | {"use_conv_bias": False, "conv_kernel": 2, "time_step_limit": [0.02, 0.08]},
    "granitemoehybrid": GRANITE,
    "granitemoehybrid dense": GRANITE
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2}
    | {"mamba_proj_bias": True, "attention_bias": True},
    "lfm2": LFM2
    | {"conv_bias": True, "block_multiple_of": 20, "block_ffn_dim_multiplier": 1.5}
    | {"conv_L_cache": 4},
    "lfm2_moe": LFM2
    | {"num_dense_layers": 1, "num_experts": 5, "num_experts_per_tok": 3}
    | {"moe_intermediate_size": 40, "routed_scaling_factor": 1.5},
}


def config_of(name, **changes):
    return transformers.AutoConfig.for_model(name.split()[0], **FAMILIES[name] | changes)


def save(folder, name, original=True, **changes):
    """Save one of `FAMILIES`, under its publisher's tensor names if `original`."""
    return save_config(folder, config_of(name, **changes), save_original_format=original)


def save_config(folder, config, *auto, **saving):
    """As initialised, a state would be forgotten within a few tokens, and no router biased."""
    model = tiny.save_model(folder, config, *auto, **saving)
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            tensor.copy_(torch.linspace(-5, 0, len(tensor))[torch.randperm(len(tensor))])
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            tensor.normal_(std=0.2)
    model.save_pretrained(folder, **saving)
    return model
