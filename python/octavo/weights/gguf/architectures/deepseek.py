"""DeepSeek-V3, and the families that also choose experts by sigmoids: GLM-4.5 and MiniMax-M2."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    HEAD_NORMS,
    NORMS,
    OUTER,
    experts,
    like_llama,
    mlp,
)
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

_SIGMOID = 2
_MLPS = {
    **mlp(),
    **experts(),
    **mlp("mlp.shared_experts", "_shexp"),
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
}
_EXPANSION = "self_attn.kv_b_proj"
_LATENT_ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_output": "self_attn.o_proj",
}
# Each is a stack with a matrix for each head, and the keys' are transposed.
_HEADS_AS_ROWS = {
    "blk.{}.attn_k_b.weight": undo.on_floats(lambda keys: keys.float().mT.flatten(0, 1)),
    "blk.{}.attn_v_b.weight": undo.on_floats(lambda values: values.float().flatten(0, 1)),
}


def deepseek2(file: GgufFile) -> Translation:
    if file.get(".attention.temperature_scale"):
        raise GgufError(f"{file} is a deepseek2 like Mistral Large 3, which Octavo does not run")
    config = like_llama(file, "deepseek_v3", "DeepseekV3ForCausalLM") | _routed(file)
    heads, turned = config["num_attention_heads"], file[".rope.dimension_count"]
    # The plain lengths are those of the cached row, in the files that have these as well.
    keys, values = (
        file.get(f".attention.{part}_length_mla") or file[f".attention.{part}_length"]
        for part in ("key", "value")
    )
    config |= {
        "num_key_value_heads": heads,
        "head_dim": turned,
        "q_lora_rank": file.get(".attention.q_lora_rank") or None,
        "kv_lora_rank": file[".attention.kv_lora_rank"],
        "qk_nope_head_dim": keys - turned,
        "qk_rope_head_dim": turned,
        "v_head_dim": values,
    }
    rope = config["rope_parameters"]
    rope.pop("partial_rotary_factor", None)
    if "mscale_all_dim" in rope:  # Only this architecture stores a tenth of it, for both.
        rope["mscale"] = rope["mscale_all_dim"] = 10 * rope["mscale_all_dim"]
    expansion: Table = {"attn_kv_b": _EXPANSION, "attn_k_b": None, "attn_v_b": None}
    if not file.has("blk.*.attn_kv_b.weight"):
        by_head = undo.by_group(heads, heads * (keys - turned), heads * values)
        expansion = {("attn_k_b", "attn_v_b"): (_EXPANSION, by_head)}
    block = {**NORMS, **_LATENT_ATTENTION, **expansion, **_MLPS}
    return Translation(config, OUTER, block, before_joining=_HEADS_AS_ROWS)


def glm4_moe(file: GgufFile) -> Translation:
    config = like_llama(file, "glm4_moe", "Glm4MoeForCausalLM") | _routed(file)
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    config |= {
        "attention_bias": file.has("blk.*.attn_q.bias") or file.has("blk.*.attn_qkv.bias"),
        "use_qk_norm": file.has("blk.*.attn_q_norm.weight"),
    }
    norms = NORMS | {"post_attention_norm": "post_attention_layernorm"}
    return Translation(config, OUTER, norms | ATTENTION | HEAD_NORMS | _MLPS)


def minimax_m2(file: GgufFile) -> Translation:
    _require_sigmoids(file)
    config = like_llama(file, "minimax_m2", "MiniMaxM2ForCausalLM") | {
        "intermediate_size": file[".expert_feed_forward_length"],
        "num_local_experts": file[".expert_count"],
        "num_experts_per_tok": file[".expert_used_count"],
    }
    bias = {"exp_probs_b.bias": "mlp.e_score_correction_bias"}
    return Translation(config, OUTER, NORMS | ATTENTION | HEAD_NORMS | experts() | bias)


def _routed(file: GgufFile) -> dict[str, Any]:
    _require_sigmoids(file)
    return {
        "first_k_dense_replace": file.get(".leading_dense_block_count", 0),
        "n_routed_experts": file[".expert_count"],
        "num_experts_per_tok": file[".expert_used_count"],
        "moe_intermediate_size": file[".expert_feed_forward_length"],
        "n_shared_experts": file.get(".expert_shared_count", 0),
        "n_group": file.get(".expert_group_count") or 1,
        "topk_group": file.get(".expert_group_used_count") or 1,
        "routed_scaling_factor": file.get(".expert_weights_scale") or 1.0,
        "norm_topk_prob": file.get(".expert_weights_norm", False),
    }


def _require_sigmoids(file: GgufFile) -> None:
    """Some files do not name their function. Only sigmoids come with a bias."""
    is_sigmoid = file.get(".expert_gating_func", _SIGMOID) == _SIGMOID
    if not (is_sigmoid and file.has("blk.*.exp_probs_b.bias")):
        raise GgufError(
            f"{file} is a {file.architecture} that does not choose experts by sigmoids, such as "
            f"DeepSeek-V2, which Octavo does not read from GGUF; use the original checkpoint"
        )


ARCHITECTURES = {"deepseek2": deepseek2, "glm4moe": glm4_moe, "minimax-m2": minimax_m2}
