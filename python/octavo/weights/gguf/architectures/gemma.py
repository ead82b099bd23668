"""Gemma 1 to 3, whose norms are stored with their 1 added."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    FULL,
    HEAD_NORMS,
    NORMS,
    OUTER,
    SLIDING,
    like_llama,
    mlp,
    rotary,
    undoing,
    windowed_layers,
)
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Translation

SANDWICH_NORMS = {
    "attn_norm": "input_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_OUTER = OUTER | undoing(undo.less_one, {"output_norm": "norm"})
_BLOCK = ATTENTION | mlp() | undoing(undo.less_one, SANDWICH_NORMS | HEAD_NORMS)


def gemma(file: GgufFile) -> Translation:
    block = ATTENTION | mlp() | undoing(undo.less_one, NORMS)
    return Translation(_like_gemma(file, "gemma", "GemmaForCausalLM"), _OUTER, block)


def gemma2(file: GgufFile) -> Translation:
    config = _like_gemma(file, "gemma2", "Gemma2ForCausalLM")
    config |= _query_scale(config, layers_of_27b=46) | {
        "layer_types": windowed_layers(file, 2),
        "sliding_window": file.get(".attention.sliding_window", 4096),
        "attn_logit_softcapping": file.get(".attn_logit_softcapping", 50.0),
        "final_logit_softcapping": file.get(".final_logit_softcapping", 30.0),
    }
    return Translation(config, _OUTER, _BLOCK)


def gemma3(file: GgufFile) -> Translation:
    config = _like_gemma(file, "gemma3_text", "Gemma3ForCausalLM")
    window = file.get(".attention.sliding_window")
    local = {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", 10000.0)}
    config |= _query_scale(config, layers_of_27b=62) | {
        "max_position_embeddings": file[".context_length"],
        "layer_types": windowed_layers(file, 6 if window else 1),
        "sliding_window": window or file[".context_length"],
        "rope_parameters": {FULL: rotary(file), SLIDING: local},
        "final_logit_softcapping": file.get(".final_logit_softcapping") or None,
    }
    return Translation(config, _OUTER, _BLOCK)


def _like_gemma(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    # Gemma's activations overflow float16, whatever type its weights were converted to.
    return like_llama(file, model_type, architecture) | {"dtype": "bfloat16"}


def _query_scale(config: dict[str, Any], layers_of_27b: int) -> dict[str, Any]:
    """A file does not state it. Only the 27B models have another than their head size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    size = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": size}


ARCHITECTURES = {"gemma": gemma, "gemma2": gemma2, "gemma3": gemma3}
