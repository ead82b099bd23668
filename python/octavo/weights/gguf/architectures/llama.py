"""Llama, which is also GGUF's name for Mistral and Mixtral; Granite; and Phi-3."""

from typing import Any

from octavo.weights.gguf.architectures.common import (
    NORMS,
    OUTER,
    experts,
    like_llama,
    mlp,
    paired_attention,
)
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Translation

_PHI3 = NORMS | {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}


def llama(file: GgufFile) -> Translation:
    if file.get(".expert_count"):
        config = like_llama(file, "mixtral", "MixtralForCausalLM") | routed(file)
    else:
        config = like_llama(file, "llama", "LlamaForCausalLM") | _mlp_bias(file)
    return _translation(config)


def granite(file: GgufFile) -> Translation:
    if file.get(".expert_count"):
        config = like_llama(file, "granitemoe", "GraniteMoeForCausalLM") | routed(file)
    else:
        config = like_llama(file, "granite", "GraniteForCausalLM") | _mlp_bias(file)
    return _translation(config | multipliers(file, config))


def phi3(file: GgufFile) -> Translation:
    config = like_llama(file, "phi3", "Phi3ForCausalLM") | {
        "sliding_window": file.get(".attention.sliding_window") or None,
        "original_max_position_embeddings": file.get(
            ".rope.scaling.original_context_length", file[".context_length"]
        ),
    }
    return Translation(
        config, OUTER | {"rope_factors_long": None, "rope_factors_short": None}, _PHI3
    )


def routed(file: GgufFile) -> dict[str, Any]:
    return {
        "num_local_experts": file.get(".expert_count", 0),
        "num_experts_per_tok": file.get(".expert_used_count", 0),
    }


def multipliers(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    """Granite's."""
    return {
        "attention_multiplier": file.get(".attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": file.get(".embedding_scale") or 1.0,
        "residual_multiplier": file.get(".residual_scale") or 1.0,
        "logits_scaling": file.get(".logit_scale") or 1.0,
    }


def _mlp_bias(file: GgufFile) -> dict[str, Any]:
    return {"mlp_bias": file.has("blk.*.ffn_down.bias")}


def _translation(config: dict[str, Any]) -> Translation:
    return Translation(config, OUTER, {**NORMS, **paired_attention(config), **mlp(), **experts()})


ARCHITECTURES = {"llama": llama, "granite": granite, "granitemoe": granite, "phi3": phi3}
