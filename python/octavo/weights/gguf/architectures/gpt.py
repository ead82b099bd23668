"""The decoders with LayerNorm and a plain MLP: GPT-2, StarCoder, GPT-NeoX, Falcon and Phi-2."""

from typing import Any

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import (
    ATTENTION,
    NORMS,
    OUTER,
    first_shape,
    head_size,
    kv_heads,
    rotary,
    sizes,
)
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation

_GPT2_OUTER = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
_GPT2 = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_WIDENING = {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
_PHI = ATTENTION | {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.dense",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
}


def gpt2(file: GgufFile) -> Translation:
    return _like_gpt2(file, sizes(file, "gpt2", "GPT2LMHeadModel"))


def starcoder(file: GgufFile) -> Translation:
    config = sizes(file, "gpt_bigcode", "GPTBigCodeForCausalLM")
    return _like_gpt2(file, config | {"multi_query": True})


def starcoder2(file: GgufFile) -> Translation:
    config = sizes(file, "starcoder2", "Starcoder2ForCausalLM") | {
        "intermediate_size": _inner(file),
        "num_key_value_heads": kv_heads(file),
        "norm_epsilon": _epsilon(file),
        "rope_parameters": rotary(file),
        "use_bias": file.has("blk.*.ffn_up.bias"),
        "sliding_window": file.get(".attention.sliding_window"),
    }
    plain = {"ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"}
    return Translation(config, OUTER, NORMS | ATTENTION | plain)


def gpt_neox(file: GgufFile) -> Translation:
    config = sizes(file, "gpt_neox", "GPTNeoXForCausalLM") | {
        "intermediate_size": _inner(file),
        "layer_norm_eps": _epsilon(file),
        "rope_parameters": {"partial_rotary_factor": 1.0} | rotary(file),
        "use_parallel_residual": file[".use_parallel_residual"],
        "attention_bias": file.has("blk.*.attn_output.bias"),
    }
    block: Table = {
        **NORMS,
        **_WIDENING,
        "attn_qkv": ("attention.query_key_value", _by_kv_head(file)),
        "attn_output": "attention.dense",
    }
    outer = {"token_embd": "embed_in", "output_norm": "final_layer_norm"}
    return Translation(config, outer, block, base="gpt_neox.", head="embed_out")


def falcon(file: GgufFile) -> Translation:
    two_norms = file.has("blk.*.attn_norm_2.weight")
    config = sizes(file, "falcon", "FalconForCausalLM") | {
        "ffn_hidden_size": _inner(file),
        "new_decoder_architecture": True,
        "num_kv_heads": kv_heads(file),
        "num_ln_in_parallel_attn": 2 if two_norms else 1,
        "layer_norm_epsilon": _epsilon(file),
        "rope_parameters": rotary(file),
        "bias": file.has("blk.*.attn_output.bias"),
    }
    block: Table = {
        **_WIDENING,
        "attn_norm": "ln_mlp" if two_norms else "input_layernorm",
        "attn_norm_2": "ln_attn",
        "attn_qkv": ("self_attention.query_key_value", _by_kv_head(file)),
        "attn_output": "self_attention.dense",
    }
    outer = {"token_embd": "word_embeddings", "output_norm": "ln_f"}
    return Translation(config, outer, block, base="transformer.", blocks="h")


def phi2(file: GgufFile) -> Translation:
    config = sizes(file, "phi", "PhiForCausalLM") | {
        "intermediate_size": _inner(file),
        "num_key_value_heads": kv_heads(file),
        "layer_norm_eps": _epsilon(file),
        "rope_parameters": {"partial_rotary_factor": 1.0} | rotary(file),
    }
    return Translation(config, OUTER | {"output_norm": "final_layernorm"}, _PHI)


def _like_gpt2(file: GgufFile, config: dict[str, Any]) -> Translation:
    config |= {
        "max_position_embeddings": file.shape("position_embd.weight")[0],
        "n_inner": _inner(file),
        "layer_norm_epsilon": _epsilon(file),
    }
    return Translation(config, _GPT2_OUTER, _GPT2, base="transformer.", blocks="h")


def _inner(file: GgufFile) -> int:
    """Several converters state four times the width, whatever it is."""
    return first_shape(file, "ffn_up.weight")[0]


def _epsilon(file: GgufFile) -> float:
    return file[".attention.layer_norm_epsilon"]


def _by_kv_head(file: GgufFile) -> undo.Undo:
    groups, size = kv_heads(file), head_size(file)
    return undo.by_group(groups, file[".attention.head_count"] * size, groups * size, groups * size)


ARCHITECTURES = {
    "gpt2": gpt2,
    "starcoder": starcoder,
    "starcoder2": starcoder2,
    "gptneox": gpt_neox,
    "falcon": falcon,
    "phi2": phi2,
}
