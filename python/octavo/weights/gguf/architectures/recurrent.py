"""The hybrids with Mamba-2, Granite 4 and Nemotron-H, and with short convolutions, LFM2."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    FULL,
    LINEAR,
    NORMS,
    OUTER,
    experts,
    first_shape,
    head_size,
    kv_heads,
    like_llama,
    mlp,
    paired_attention,
    rotary,
    sizes,
)
from octavo.weights.gguf.architectures.llama import multipliers, routed
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

# Granite 4 has its MLP under the shared expert's names only if it has routed experts too.
_GRANITE_MLPS: Table = {
    **experts(),
    **{(f"ffn_gate{k}", f"ffn_up{k}"): "shared_mlp.input_linear" for k in ("", "_shexp")},
    **{f"ffn_down{k}": "shared_mlp.output_linear" for k in ("", "_shexp")},
}
_NEMOTRON_MLPS = {
    **mlp("mixer"),
    **experts("mixer"),
    **mlp("mixer.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
_NEMOTRON_LAYERS = {
    "ssm_a": LINEAR,
    "attn_output.weight": FULL,
    "ffn_gate_inp.weight": "moe",
    "ffn_down.weight": "mlp",
}
_LFM2_OUTER = OUTER | dict.fromkeys(["token_embd_norm", "output_norm"], "embedding_norm")
_LFM2: Table = {
    **ATTENTION,
    **experts("feed_forward"),
    "attn_norm": "operator_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv.weight": ("conv.conv.weight", undo.depthwise),
    "shortconv.conv.bias": "conv.conv.bias",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}


def granite_hybrid(file: GgufFile) -> Translation:
    config = like_llama(file, "granitemoehybrid", "GraniteMoeHybridForCausalLM")
    shared = "ffn_down_shexp.weight" if file.get(".expert_count") else "ffn_down.weight"
    heads, inner = file[".ssm.time_step_rank"], file[".ssm.inner_size"]
    config |= routed(file) | multipliers(file, config)
    config |= {
        "layer_types": _layer_types(file, config, {"ssm_a": LINEAR, "attn_output.weight": FULL}),
        "shared_intermediate_size": first_shape(file, shared)[1],
        "position_embedding_type": "rope" if file.get(".rope.scaling.finetuned", True) else "nope",
        "mamba_n_heads": heads,
        "mamba_d_head": inner // heads,
        "mamba_expand": inner // config["hidden_size"],
        "mamba_n_groups": file[".ssm.group_count"],
        "mamba_d_state": file[".ssm.state_size"],
        "mamba_d_conv": file[".ssm.conv_kernel"],
        "mamba_conv_bias": file.has("blk.*.ssm_conv1d.bias"),
        "mamba_proj_bias": file.has("blk.*.ssm_out.bias"),
    }
    block = {**NORMS, **paired_attention(config), **_mamba("mamba"), **_GRANITE_MLPS}
    return Translation(config, OUTER, block)


def nemotron_h(file: GgufFile) -> Translation:
    config = sizes(file, "nemotron_h", "NemotronHForCausalLM")
    kinds, heads = _layer_types(file, config, _NEMOTRON_LAYERS), file[".ssm.time_step_rank"]
    config |= {
        "layers_block_type": kinds,
        "num_key_value_heads": kv_heads(file),
        "head_dim": head_size(file),
        "layer_norm_epsilon": file.get(".attention.layer_norm_epsilon")
        or file[".attention.layer_norm_rms_epsilon"],
        "mamba_num_heads": heads,
        "mamba_head_dim": file[".ssm.inner_size"] // heads,
        "n_groups": file[".ssm.group_count"],
        "ssm_state_size": file[".ssm.state_size"],
        "conv_kernel": file[".ssm.conv_kernel"],
        "use_conv_bias": file.has("blk.*.ssm_conv1d.bias"),
        "use_bias": file.has("blk.*.ssm_out.bias"),
        "mlp_bias": file.has("blk.*.ffn_down.bias") or file.has("blk.*.ffn_down_shexp.bias"),
    }
    if "mlp" in kinds:
        config["intermediate_size"] = first_shape(file, "ffn_down.weight")[1]
    if "moe" in kinds:
        config |= _nemotron_experts(file)
    attention = paired_attention(config, "mixer")
    block = {"attn_norm": "norm", **attention, **_mamba("mixer"), **_NEMOTRON_MLPS}
    return Translation(config, {"token_embd": "embeddings", "output_norm": "norm_f"}, block)


def lfm2(file: GgufFile) -> Translation:
    config = _like_lfm2(file, "lfm2", "Lfm2ForCausalLM") | {"block_auto_adjust_ff_dim": False}
    return Translation(config, _LFM2_OUTER, _LFM2)


def lfm2_moe(file: GgufFile) -> Translation:
    config = _like_lfm2(file, "lfm2_moe", "Lfm2MoeForCausalLM") | {
        "num_dense_layers": file.get(".leading_dense_block_count", 0),
        "num_experts": file[".expert_count"],
        "num_experts_per_tok": file[".expert_used_count"],
        "moe_intermediate_size": file[".expert_feed_forward_length"],
        "use_expert_bias": file.has("blk.*.exp_probs_b.bias"),
        "routed_scaling_factor": file.get(".expert_weights_scale") or 1.0,
    }
    return Translation(config, _LFM2_OUTER, _LFM2)


def _mamba(module: str) -> Table:
    return {
        "ssm_in": f"{module}.in_proj",
        "ssm_conv1d.weight": (f"{module}.conv1d.weight", undo.depthwise),
        "ssm_conv1d.bias": f"{module}.conv1d.bias",
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_a": (f"{module}.A_log", undo.flat, undo.log_of_negated),
        "ssm_d": (f"{module}.D", undo.flat),
        "ssm_norm": (f"{module}.norm", undo.flat),
        "ssm_out": f"{module}.out_proj",
    }


def _layer_types(file: GgufFile, config: dict[str, Any], by_tensor: dict[str, str]) -> list[str]:
    """Each layer's type, by the first of these tensors that it has; or else by the last."""

    def kind(layer: int) -> str:
        found = (kind for tensor, kind in by_tensor.items() if file.has(f"blk.{layer}.{tensor}"))
        return next(found, list(by_tensor.values())[-1])

    return [kind(layer) for layer in range(config["num_hidden_layers"])]


def _nemotron_experts(file: GgufFile) -> dict[str, Any]:
    return {
        "n_routed_experts": file[".expert_count"],
        "num_experts_per_tok": file[".expert_used_count"],
        "moe_intermediate_size": first_shape(file, "ffn_down_exps.weight")[-1],
        "moe_shared_expert_intermediate_size": first_shape(file, "ffn_down_shexp.weight")[-1],
        "moe_latent_size": file.get(".moe_latent_size") or None,
        "n_group": file.get(".expert_group_count") or 1,
        "topk_group": file.get(".expert_group_used_count") or 1,
        "norm_topk_prob": file.get(".expert_weights_norm", False),
        "routed_scaling_factor": file.get(".expert_weights_scale") or 1.0,
    }


def _like_lfm2(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    config = sizes(file, model_type, architecture)
    kinds = {"shortconv.conv.weight": "conv", "attn_output.weight": FULL}
    return config | {
        "layer_types": _layer_types(file, config, kinds),
        "intermediate_size": file[".feed_forward_length"],
        "num_key_value_heads": kv_heads(file),
        "norm_eps": file[".attention.layer_norm_rms_epsilon"],
        "rope_parameters": rotary(file),
        "conv_L_cache": file[".shortconv.l_cache"],
        "conv_bias": file.has("blk.*.shortconv.conv.bias"),
    }


ARCHITECTURES = {
    "granitehybrid": granite_hybrid,
    "nemotron_h": nemotron_h,
    "nemotron_h_moe": nemotron_h,
    "lfm2": lfm2,
    "lfm2moe": lfm2_moe,
}
