"""Files of the architectures that `converted.tar.xz` lacks, written with the `gguf` package.

That package names every tensor and setting. The layouts are those of llama.cpp's converter.
"""

import copy
import re

import gguf
import torch
import transformers
from safetensors.torch import load_file

from tests.weights.gguf.originals import (
    LLAMA,
    PROMPT,
    YARN,
    finish,
    logprobs_of,
    randomized,
    rope,
)

_ROUTED = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 3}
_ROUTED |= {"moe_intermediate_size": 32, "n_shared_experts": 2, "routed_scaling_factor": 1.7}
_ROUTED |= {"n_group": 4, "topk_group": 2}
_LATENT = {key: value for key, value in LLAMA.items() if key != "head_dim"} | _ROUTED
_LATENT |= {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 32, "v_head_dim": 24}
_LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 16}
_HALF_TURNS = LLAMA | rope(partial_rotary_factor=0.5)
MODELS = {
    "deepseek_v3": _LATENT | rope(**YARN, mscale=0.7, mscale_all_dim=0.7),
    "deepseek_v3 unsplit": _LATENT | {"q_lora_rank": None, "norm_topk_prob": False},
    "glm4_moe_lite": _LATENT | {"n_group": 1, "topk_group": 1},
    "glm4_moe": _HALF_TURNS | _ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "minimax_m2": _HALF_TURNS | {"num_local_experts": 5, "num_experts_per_tok": 2},
}
"""A name's first word is the model type. The first converters left `kv_b_proj` unsplit."""
_ARCHITECTURES = {
    "deepseek_v3": gguf.MODEL_ARCH.DEEPSEEK2,
    "glm4_moe_lite": gguf.MODEL_ARCH.DEEPSEEK2,
    "glm4_moe": gguf.MODEL_ARCH.GLM4_MOE,
    "minimax_m2": gguf.MODEL_ARCH.MINIMAXM2,
}
ARCHITECTURES = {gguf.MODEL_ARCH_NAMES[each] for each in _ARCHITECTURES.values()}


def write(name, folder):
    """Returns the file of one of `MODELS`, and transformers' logprobs of `PROMPT`."""
    config = transformers.AutoConfig.for_model(name.split()[0], **copy.deepcopy(MODELS[name]))
    auto = transformers.AutoModelForCausalLM
    model = randomized(auto.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder / "original")
    tensors = _stacked(load_file(folder / "original/model.safetensors"))

    architecture = _ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path := folder / "model.gguf", gguf.MODEL_ARCH_NAMES[architecture])
    _add_settings(writer, config, MODELS[name])
    if architecture == gguf.MODEL_ARCH.DEEPSEEK2:
        _add_latent_attention(writer, config, tensors, split="unsplit" not in name)
    else:
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_dimension_count(config.head_dim // 2)
    if architecture == gguf.MODEL_ARCH.GLM4_MOE:
        writer.add_block_count(config.num_hidden_layers + 1)
        writer.add_nextn_predict_layers(1)
        tensors[f"model.layers.{config.num_hidden_layers}.enorm.weight"] = torch.ones(32)
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers + 1)
    for own, tensor in tensors.items():
        stored = names.get_name(own.replace("correction_", "correction."), (".weight", ".bias"))
        writer.add_tensor(stored, tensor.contiguous().numpy())
    finish(writer)
    return path, torch.tensor(logprobs_of(model, input_ids=torch.tensor([PROMPT])))


def _stacked(tensors):
    stacks = {}
    for name in sorted(tensors):
        stacks.setdefault(re.sub(r"experts\.\d\.", "experts.", name), []).append(tensors[name])
    return {name: torch.stack(each) if len(each) > 1 else each[0] for name, each in stacks.items()}


def _add_settings(writer, config, stated):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_expert_count(config.num_local_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(
        stated.get("moe_intermediate_size", config.intermediate_size)
    )
    if config.model_type != "glm4_moe_lite":  # Whose config has no `scoring_func`.
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    if config.model_type != "minimax_m2":
        writer.add_leading_dense_block_count(stated["first_k_dense_replace"])
        writer.add_expert_shared_count(config.n_shared_experts)
        writer.add_expert_group_count(config.n_group)
        writer.add_expert_group_used_count(config.topk_group)
        writer.add_expert_weights_scale(config.routed_scaling_factor)
        if config.norm_topk_prob:
            writer.add_expert_weights_norm(True)


def _add_latent_attention(writer, config, tensors, split):
    turned, latent = config.qk_rope_head_dim, config.kv_lora_rank
    sizes = config.qk_nope_head_dim, config.v_head_dim
    writer.add_rope_dimension_count(turned)
    writer.add_kv_lora_rank(latent)
    if config.q_lora_rank:
        writer.add_q_lora_rank(config.q_lora_rank)
    if (scaling := config.rope_parameters)["rope_type"] == "yarn":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling["factor"])
        writer.add_rope_scaling_orig_ctx_len(scaling["original_max_position_embeddings"])
        writer.add_rope_scaling_yarn_log_mul(0.1 * scaling["mscale_all_dim"])
    writer.add_key_length((latent if split else sizes[0]) + turned)
    writer.add_value_length(latent if split else sizes[1])
    if not split:
        return
    writer.add_head_count_kv(1)
    writer.add_key_length_mla(sizes[0] + turned)
    writer.add_value_length_mla(sizes[1])
    for name in [each for each in tensors if "kv_b_proj" in each]:
        keys, values = tensors.pop(name).view(-1, sum(sizes), latent).split(sizes, dim=1)
        tensors |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
