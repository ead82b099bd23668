"""What a GGUF file says of generating and of embedding, in the form of the usual JSON files."""

from typing import Any

from octavo.weights.gguf.errors import GgufError
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tokens import ENDS

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def generation_config(file: GgufFile) -> dict[str, Any]:
    values = {name: file.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    values["suppress_tokens"] = file.get("tokenizer.ggml.suppress_tokens")
    values["eos_token_id"] = _end_tokens(file) or None
    return {name: value for name, value in values.items() if value is not None}


def pooling_files(file: GgufFile) -> dict[str, Any]:
    """sentence-transformers' files, if the model embeds. As in llama.cpp, it normalises."""
    if not (kind := file.get(".pooling_type")) or file.has("cls.output.weight"):
        return {}
    if kind not in _POOLING_MODES:
        raise GgufError(
            f"{file} has the pooling_type {kind}, and no classifier to rank with; convert the "
            f"model again"
        )
    modules = [
        {"type": f"sentence_transformers.models.{name}", "path": path}
        for name, path in _MODULES.items()
    ]
    return {
        "modules.json": modules,
        "1_Pooling/config.json": {"pooling_mode": _POOLING_MODES[kind]},
    }


def _end_tokens(file: GgufFile) -> list[int]:
    added = file.header.added_tokens
    named = {name: added[name] for name in ENDS if name in added}
    stated = [file.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom")]
    ends = {token for token in (*stated, *named.values()) if token is not None}
    if {"<|return|>", "<|call|>", "<|end|>"} <= named.keys():
        ends.remove(named["<|end|>"])  # In gpt-oss it only parts the messages of one answer.
    return sorted(ends)
