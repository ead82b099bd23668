"""Gemma and Muse. A norm that scales by 1 + w is stored with the 1 added."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    FULL,
    HEAD_NORMS,
    NORMS,
    OUTER,
    SLIDING,
    first_shape,
    like_llama,
    mlp,
    paired_attention,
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
_GEMMA4_OUTER = OUTER | {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_GEMMA4 = {
    **SANDWICH_NORMS,
    **ATTENTION,
    **HEAD_NORMS,
    **mlp(),
    **mlp("experts.{}", "_exps"),
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale.weight": "layer_scalar",
}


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
    config |= _query_scale(config, layers_of_27b=62) | {
        "max_position_embeddings": file[".context_length"],
        "layer_types": windowed_layers(file, 6 if window else 1),
        "sliding_window": window or file[".context_length"],
        "rope_parameters": {FULL: rotary(file), SLIDING: _windows_rotary(file)},
        "final_logit_softcapping": file.get(".final_logit_softcapping") or None,
    }
    return Translation(config, _OUTER, _BLOCK)


def gemma4(file: GgufFile) -> Translation:
    config = _like_gemma(file, "gemma4_text", "Gemma4ForCausalLM")
    kinds, sharing = windowed_layers(file, 6), file.get(".attention.shared_kv_layers", 0)
    heads, widths = (
        each if isinstance(each, list) else [each] * len(kinds)
        for each in (file[".attention.head_count_kv"], file[".feed_forward_length"])
    )
    full, divisors = f"blk.{kinds.index(FULL)}", file.numbers("rope_freqs.weight")
    config |= {
        "layer_types": kinds,
        "sliding_window": file[".attention.sliding_window"],
        "head_dim": file[".attention.key_length_swa"],
        "global_head_dim": file[".attention.key_length"],
        "num_key_value_heads": heads[0],
        "num_global_key_value_heads": heads[-1],
        "attention_k_eq_v": file.has(f"{full}.attn_k.weight")
        and not file.has(f"{full}.attn_v.weight"),
        "num_kv_shared_layers": sharing,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": file.get(".embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "pad_token_id": file.get("tokenizer.ggml.padding_token_id", 0),
        "final_logit_softcapping": file.get(".final_logit_softcapping") or None,
        "rope_parameters": {
            # The frequencies that stand still are stored as divided by 1e30.
            FULL: {"rope_type": "proportional", "rope_theta": file[".rope.freq_base"]}
            | {"partial_rotary_factor": divisors.count(1) / len(divisors)},
            SLIDING: _windows_rotary(file),
        },
    }
    if file.get(".expert_count"):
        config |= {
            "enable_moe_block": True,
            "num_experts": file[".expert_count"],
            "top_k_experts": file[".expert_used_count"],
            "moe_intermediate_size": first_shape(file, "ffn_down_exps.weight")[-1],
        }
    return Translation(config, _GEMMA4_OUTER, _GEMMA4)


def muse(file: GgufFile) -> Translation:
    text = like_llama(file, "muse_glimmer_text", "MuseGlimmerForConditionalGeneration")
    kinds, theta = windowed_layers(file, 4), text["rope_parameters"]["rope_theta"]
    text |= {
        "layer_types": kinds,
        "sliding_window": file[".attention.sliding_window"],
        "layer_rope_theta": [theta if kind == SLIDING else 0 for kind in kinds],
        "output_multiplier": file[".logit_scale"],
        "final_logit_softcapping": file[".final_logit_softcapping"],
        # The heads' norms have no weights. The converter makes some, to hold this factor.
        "qk_scale_factor": file.numbers("blk.0.attn_q_norm.weight")[0],
    }
    block = {
        **undoing(undo.less_one, SANDWICH_NORMS),
        **paired_attention(text),
        **dict.fromkeys(HEAD_NORMS),
        **mlp(),
        "attn_gate": "self_attn.gate_proj",
    }
    return Translation(text, OUTER, block)


def _windows_rotary(file: GgufFile) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": file.get(".rope.freq_base_swa", 10000.0)}


def _like_gemma(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    # Gemma's activations overflow float16, whatever type its weights were converted to.
    return like_llama(file, model_type, architecture) | {"dtype": "bfloat16"}


def _query_scale(config: dict[str, Any], layers_of_27b: int) -> dict[str, Any]:
    """A file does not state it. Only the 27B models have another than their head size."""
    is_27b = config["num_hidden_layers"] == layers_of_27b
    size = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return {"query_pre_attn_scalar": size}


ARCHITECTURES = {
    "gemma": gemma,
    "gemma2": gemma2,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "muse-glimmer": muse,
}
