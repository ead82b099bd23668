"""Qwen2 and Qwen3, with or without experts, and the hybrids Qwen3-Next and Qwen3.5."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    FULL,
    HEAD_NORMS,
    LINEAR,
    NORMS,
    OUTER,
    experts,
    first_shape,
    like_llama,
    mlp,
    undoing,
)
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

_MLPS: Table = {
    **mlp(),
    **experts(),
    **mlp("mlp.shared_expert", "_shexp"),
    "ffn_gate_inp_shexp": ("mlp.shared_expert_gate", undo.as_matrix),
}
_BLOCK: Table = {**NORMS, **ATTENTION, **HEAD_NORMS, **_MLPS}
_HYBRID_NORMS = {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm"}
_HYBRID_OUTER = OUTER | undoing(undo.less_one, {"output_norm": "norm"})
_HYBRID_BLOCK = {
    **undoing(undo.less_one, _HYBRID_NORMS | HEAD_NORMS),
    **ATTENTION,
    **_MLPS,
    "ssm_norm": "linear_attn.norm",
}


def qwen2(file: GgufFile) -> Translation:
    return Translation(like_llama(file, "qwen2", "Qwen2ForCausalLM"), OUTER, _BLOCK)


def qwen3(file: GgufFile) -> Translation:
    config = like_llama(file, "qwen3", "Qwen3ForCausalLM")
    if file.get(".classifier.output_labels") != ["yes", "no"]:
        return Translation(config, OUTER, _BLOCK)
    # A reranker's file has those two rows of the head. Its score is the odds between them.
    config |= {
        "architectures": ["Qwen3ForSequenceClassification"],
        "is_original_qwen3_reranker": True,
        "num_labels": 1,
    }
    odds = undo.on_floats(lambda rows: rows[:1].float() - rows[1:].float())
    return Translation(config, OUTER, _BLOCK, more={"cls.output": ("score", odds)})


def qwen2_moe(file: GgufFile) -> Translation:
    config = like_llama(file, "qwen2_moe", "Qwen2MoeForCausalLM")
    biased = file.has("blk.*.attn_q.bias") or file.has("blk.*.attn_qkv.bias")
    config |= _routed(file, config, renormalize=False) | {"qkv_bias": biased}
    return Translation(config, OUTER, _BLOCK)


def qwen3_moe(file: GgufFile) -> Translation:
    config = like_llama(file, "qwen3_moe", "Qwen3MoeForCausalLM")
    return Translation(config | _routed(file, config), OUTER, _BLOCK)


def qwen3_next(file: GgufFile) -> Translation:
    config = _hybrid(file, "qwen3_next", "Qwen3NextForCausalLM")
    key_heads, values = file[".ssm.group_count"], file[".ssm.inner_size"]
    keys = key_heads * file[".ssm.state_size"]
    regrouped = undo.by_group(key_heads, keys, keys, values, values)
    mixer: Table = {
        ("attn_qkv", "attn_gate"): ("linear_attn.in_proj_qkvz", regrouped),
        "ssm_in": "linear_attn.in_proj_qkvz",  # As the first converters left it.
        "ssm_ba": "linear_attn.in_proj_ba",
        "ssm_conv1d": ("linear_attn.conv1d", undo.depthwise),
        "ssm_a": ("linear_attn.A_log", undo.log_of_negated),
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_out": "linear_attn.out_proj",
    }
    return Translation(config | _routed(file, config), _HYBRID_OUTER, {**_HYBRID_BLOCK, **mixer})


def qwen3_5(file: GgufFile) -> Translation:
    config = _hybrid(file, "qwen3_5_text", "Qwen3_5ForCausalLM")
    return Translation(config, _HYBRID_OUTER, {**_HYBRID_BLOCK, **_tiled_delta_net(file)})


def qwen3_5_moe(file: GgufFile) -> Translation:
    config = _hybrid(file, "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
    config |= _routed(file, config)
    return Translation(config, _HYBRID_OUTER, {**_HYBRID_BLOCK, **_tiled_delta_net(file)})


def _routed(file: GgufFile, config: dict[str, Any], renormalize: bool = True) -> dict[str, Any]:
    layers = range(config["num_hidden_layers"])
    values = {
        "num_experts": file[".expert_count"],
        "num_experts_per_tok": file[".expert_used_count"],
        "moe_intermediate_size": first_shape(file, "ffn_down_exps.weight")[-1],
        "norm_topk_prob": file.get(".expert_weights_norm", renormalize),
        "mlp_only_layers": [i for i in layers if not file.has(f"blk.{i}.ffn_gate_inp.weight")],
    }
    if file.has("blk.*.ffn_down_shexp.weight"):
        values["shared_expert_intermediate_size"] = first_shape(file, "ffn_down_shexp.weight")[-1]
    return values


def _hybrid(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    config = like_llama(file, model_type, architecture)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    layers, value_heads = range(config["num_hidden_layers"]), file[".ssm.time_step_rank"]
    return config | {
        "layer_types": [LINEAR if file.has(f"blk.{i}.ssm_a") else FULL for i in layers],
        "linear_conv_kernel_dim": file[".ssm.conv_kernel"],
        "linear_num_key_heads": file[".ssm.group_count"],
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": file[".ssm.state_size"],
        "linear_value_head_dim": file[".ssm.inner_size"] // value_heads,
    }


def _tiled_delta_net(file: GgufFile) -> Table:
    heads = file[".ssm.group_count"], file[".ssm.time_step_rank"]
    size, keys = file[".ssm.inner_size"] // heads[1], heads[0] * file[".ssm.state_size"]
    channels, scalars = undo.untiled_rows(*heads, size, 2 * keys), undo.untiled_rows(*heads, 1)
    return {
        "attn_qkv": ("linear_attn.in_proj_qkv", channels),
        "attn_gate": ("linear_attn.in_proj_z", undo.untiled_rows(*heads, size)),
        "ssm_beta": ("linear_attn.in_proj_b", scalars),
        "ssm_alpha": ("linear_attn.in_proj_a", scalars),
        "ssm_conv1d": ("linear_attn.conv1d", channels, undo.depthwise),
        "ssm_a": ("linear_attn.A_log", scalars, undo.log_of_negated),
        "ssm_dt.bias": ("linear_attn.dt_bias", scalars),
        "ssm_out": ("linear_attn.out_proj", undo.untiled_columns(*heads, size)),
    }


ARCHITECTURES = {
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen2moe": qwen2_moe,
    "qwen3moe": qwen3_moe,
    # Without a projector these are the models above, as a text has one position on every axis.
    "qwen2vl": qwen2,
    "qwen3vl": qwen3,
    "qwen3vlmoe": qwen3_moe,
    "qwen3next": qwen3_next,
    "qwen35": qwen3_5,
    "qwen35moe": qwen3_5_moe,
}
