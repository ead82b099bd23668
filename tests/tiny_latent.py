"""Small random models with latent attention and DeepSeek's experts."""

from copy import deepcopy

import torch
from transformers import AutoConfig

from tests import tiny

DEEPSEEK = {key: value for key, value in tiny.LLAMA.items() if key != "head_dim"} | {
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "rms_norm_eps": 1e-2,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 32}
YARN |= {"beta_fast": 32, "beta_slow": 1, "mscale": 0.7, "mscale_all_dim": 1.3}


# With fewer heads many scores are exactly zero, and transformers has no rule for ties.
INDEXER = {"index_n_heads": 20, "index_head_dim": 32, "index_topk": 12}


def save_deepseek(folder, model_type="deepseek_v3", original=True, **changes):
    """Also perturbs the routers' biases, which are buffers."""
    settings = deepcopy(DEEPSEEK | changes)  # transformers writes to the rotary settings.
    model = tiny.save_model(folder, AutoConfig.for_model(model_type, **settings))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.copy_(torch.randn_like(buffer) * 0.2)
    model.save_pretrained(folder, save_original_format=original)
    return model
