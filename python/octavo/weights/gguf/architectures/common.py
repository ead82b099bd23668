"""The settings and the names that most architectures share."""

from typing import Any

from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table
from octavo.weights.gguf.undo import Undo, rotary_halves

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

OUTER = {"token_embd": "embed_tokens", "output_norm": "norm", "rope_freqs": None}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
ATTENTION = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
}
HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}

# Not `yarn_attn_factor`, which the converter fills from two settings of different meanings.
_YARN = "beta_fast", "beta_slow", "truncate"


def mlp(module: str = "mlp", kind: str = "") -> dict[str, str]:
    """The three matrices of an MLP. `kind` is `_exps` for experts, `_shexp` for a shared one."""
    return {f"ffn_{part}{kind}": f"{module}.{part}_proj" for part in ("gate", "up", "down")}


def experts(module: str = "mlp") -> dict[str, str]:
    return {"ffn_gate_inp": f"{module}.gate"} | mlp(f"{module}.experts.{{}}", "_exps")


def undoing(step: Undo, table: dict[str, str]) -> dict[str, Any]:
    return {stored: (own, step) for stored, own in table.items()}


def paired_attention(config: dict[str, Any], module: str = "self_attn") -> Table:
    """Attention whose queries and keys are stored with each rotary pair side by side."""
    heads = config["num_attention_heads"]
    return {
        "attn_q": (f"{module}.q_proj", rotary_halves(heads)),
        "attn_k": (f"{module}.k_proj", rotary_halves(config.get("num_key_value_heads", heads))),
        "attn_v": f"{module}.v_proj",
        "attn_output": f"{module}.o_proj",
    }


def sizes(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    """What every config has, under the names that transformers accepts for all."""
    vocabulary, width = file.shape("token_embd.weight")
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": file[".block_count"] - file.get(".nextn_predict_layers", 0),
        "num_attention_heads": largest(file[".attention.head_count"]),
        "max_position_embeddings": file[".context_length"],
        "tie_word_embeddings": not file.has("output.weight"),
        "bos_token_id": file.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    }


def like_llama(file: GgufFile, model_type: str, architecture: str) -> dict[str, Any]:
    """The config of a decoder with RMSNorm, grouped queries and rotary positions."""
    rope = rotary(file)
    config = sizes(file, model_type, architecture) | {
        "num_key_value_heads": kv_heads(file),
        "head_dim": head_size(file),
        "rms_norm_eps": file[".attention.layer_norm_rms_epsilon"],
        "attention_bias": file.has("blk.*.attn_output.bias"),
        "rope_parameters": rope,
    }
    if inner := largest(file.get(".feed_forward_length", 0)):
        config["intermediate_size"] = inner
    if rope["rope_type"] == "linear":  # The stated length includes the factor.
        config["max_position_embeddings"] = int(file[".context_length"] / rope["factor"])
    return config | ({} if file.get(".attention.causal", True) else {"is_causal": False})


def largest(value: int | list[int]) -> int:
    """A size that a file may list by layer, with 0 for the layers that have no such part."""
    return max(value) if isinstance(value, list) else value


def kv_heads(file: GgufFile) -> int:
    return largest(file.get(".attention.head_count_kv") or file[".attention.head_count"])


def head_size(file: GgufFile) -> int:
    stated = file.get(".attention.key_length")
    return stated or file[".embedding_length"] // largest(file[".attention.head_count"])


def first_shape(file: GgufFile, tensor: str) -> tuple[int, ...]:
    """The shape of a block's tensor, in the first block that has it."""
    names = (f"blk.{layer}.{tensor}" for layer in range(file[".block_count"]))
    return file.shape(next(filter(file.has, names), f"blk.0.{tensor}"))


def windowed_layers(file: GgufFile, period: int) -> list[str]:
    """The `layer_types` of a model whose every `period`th layer is full, unless the file says."""
    pattern = file.get(".attention.sliding_window_pattern", period)
    if isinstance(pattern, int):
        pattern = [pattern == 0 or (i + 1) % pattern for i in range(file[".block_count"])]
    return [SLIDING if each else FULL for each in pattern]


def rotary(file: GgufFile, theta: float = 10000.0) -> dict[str, Any]:
    """The `rope_parameters`. `theta` serves for a file that has none."""
    values: dict[str, Any] = {"rope_type": "default"}
    values["rope_theta"] = file.get(".rope.freq_base", theta)
    if (fraction := file.get(".rope.dimension_count", 0) / head_size(file)) not in (0, 1):
        values["partial_rotary_factor"] = fraction + 1e-9  # It is multiplied and then cut down.
    return values | _scaling(file)


def _scaling(file: GgufFile) -> dict[str, Any]:
    length, kind = file[".context_length"], file.get(".rope.scaling.type", "linear")
    original = file.get(".rope.scaling.original_context_length", length)
    factor = file.get(".rope.scaling.factor") or file.get(".rope.scale_linear") or 1.0
    if file.has("rope_freqs.weight"):
        # Llama 3's scaling is stored as a divisor for each frequency, which LongRoPE can express.
        divisors = file.numbers("rope_freqs.weight")
        return _longrope(divisors, divisors, length, length, 1.0)
    if file.has("rope_factors_long.weight"):
        short, long = (file.numbers(f"rope_factors_{each}.weight") for each in ("short", "long"))
        return _longrope(short, long, original, length, file.get(".rope.scaling.attn_factor", 1.0))
    if file.get(".rope.scaling.attn_factor", 1) != 1:
        raise GgufError(f"{file} has a rope.scaling.attn_factor, which only LongRoPE may have")
    if kind == "none" or (kind == "linear" and factor == 1):
        return {}
    if kind == "linear":
        return {"rope_type": kind, "factor": factor}
    if kind != "yarn":
        raise GgufError(f"{file} has the rotary scaling {kind!r}, which Octavo does not implement")
    stated = {name: file.get(f".rope.scaling.yarn_{name}") for name in _YARN}
    values = {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
    if multiplier := file.get(".rope.scaling.yarn_log_multiplier"):
        values |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return values | {name: value for name, value in stated.items() if value is not None}


def _longrope(
    short: list[float], long: list[float], original: int, length: int, amplitude: float
) -> dict[str, Any]:
    return {
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "original_max_position_embeddings": original,
        "factor": max(length / original, 1.0),
        "attention_factor": amplitude,
    }
