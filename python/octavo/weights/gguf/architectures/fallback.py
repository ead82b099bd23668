"""Architectures that run through transformers' own modules: OLMo, Cohere 2 and StableLM."""

from typing import Any

from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    HEAD_NORMS,
    NORMS,
    OUTER,
    experts,
    kv_heads,
    like_llama,
    mlp,
    rotary,
    sizes,
    windowed_layers,
)
from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Translation

_BLOCK = {
    **NORMS,
    **ATTENTION,
    **HEAD_NORMS,
    **mlp(),
    **experts(),
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def olmo2(file: GgufFile) -> Translation:
    if file.get(".attention.sliding_window"):
        raise GgufError(f"{file} is OLMo 3, which Octavo does not read from GGUF; use the original")
    return Translation(like_llama(file, "olmo2", "Olmo2ForCausalLM"), OUTER, _BLOCK)


def olmoe(file: GgufFile) -> Translation:
    config = like_llama(file, "olmoe", "OlmoeForCausalLM") | {
        "num_experts": file[".expert_count"],
        "num_experts_per_tok": file[".expert_used_count"],
    }
    return Translation(config, OUTER, _BLOCK)


def cohere2(file: GgufFile) -> Translation:
    config = _with_layer_norm(file, "cohere2", "Cohere2ForCausalLM") | {
        "logit_scale": file[".logit_scale"],
        "layer_types": windowed_layers(file, 4),
        "sliding_window": file[".attention.sliding_window"],
    }
    return Translation(config, OUTER, _BLOCK)


def stablelm(file: GgufFile) -> Translation:
    config = _with_layer_norm(file, "stablelm", "StableLmForCausalLM") | {
        "use_qkv_bias": file.has("blk.*.attn_q.bias") or file.has("blk.*.attn_qkv.bias"),
        "rope_parameters": {"partial_rotary_factor": 1.0} | rotary(file),
        "use_parallel_residual": not file.has("blk.*.ffn_norm.weight"),
    }
    if file.has("blk.*.attn_q_norm.weight"):
        raise GgufError(f"{file} is StableLM 2 12B, which Octavo does not read; use the original")
    return Translation(config, OUTER, _BLOCK)


def _with_layer_norm(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    return sizes(file, model_type, architecture) | {
        "intermediate_size": file[".feed_forward_length"],
        "num_key_value_heads": kv_heads(file),
        "layer_norm_eps": file[".attention.layer_norm_epsilon"],
        "rope_parameters": rotary(file),
    }


ARCHITECTURES = {"olmo2": olmo2, "olmoe": olmoe, "cohere2": cohere2, "stablelm": stablelm}
