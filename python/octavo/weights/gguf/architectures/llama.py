"""Llama, which is also GGUF's name for Mistral and Mixtral; Granite; Phi-3; and gpt-oss."""

from typing import Any

import torch

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    NORMS,
    OUTER,
    experts,
    like_llama,
    mlp,
    paired_attention,
    windowed_layers,
)
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

_PHI3 = NORMS | {
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
}
_GPT_OSS: Table = {
    **ATTENTION,
    **{f"{stack}.weight": f"{own}.weight" for stack, own in mlp("mlp.experts.{}", "_exps").items()},
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    ("ffn_gate_exps.bias", "ffn_up_exps.bias"): (
        "mlp.experts.gate_up_proj.bias",
        undo.on_floats(lambda both: torch.stack(both.chunk(2), dim=-1).flatten(1)),
    ),
    "ffn_down_exps.bias": "mlp.experts.down_proj.bias",
}


def llama(file: GgufFile) -> Translation:
    if file.get(".expert_count"):
        config = like_llama(file, "mixtral", "MixtralForCausalLM") | routed(file)
    else:
        config = like_llama(file, "llama", "LlamaForCausalLM") | _mlp_bias(file)
    return _translation(config)


def mistral3(file: GgufFile) -> Translation:
    if not (beta := file.get(".attention.temperature_scale")):
        return llama(file)
    config = like_llama(file, "ministral3", "Ministral3ForCausalLM")
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return _translation(config)


def gpt_oss(file: GgufFile) -> Translation:
    config = like_llama(file, "gpt_oss", "GptOssForCausalLM") | routed(file)
    config |= {
        "layer_types": windowed_layers(file, 2),
        "sliding_window": file[".attention.sliding_window"],
    }
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # Older files do not say.
    return Translation(config, OUTER, _GPT_OSS)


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


ARCHITECTURES = {
    "llama": llama,
    "granite": granite,
    "granitemoe": granite,
    "phi3": phi3,
    "mistral3": mistral3,
    "gpt-oss": gpt_oss,
}
