"""The types of a vocabulary's tokens, and the tokens that end an answer."""

from typing import Any

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot|>", "<EOT>", "<eos>"),
    *("<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>"),
    *("<|call|>", "<end_of_utterance>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
}
"""A file has room for three ids, and many lack the one that ends a turn. So these count by name."""


def token_types(metadata: dict[str, Any]) -> list[int]:
    """Each token's type. Older converters took some of `ENDS` for normal ones."""
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    stated = metadata.get("tokenizer.ggml.token_type") or [NORMAL] * len(tokens)
    return [CONTROL if token in ENDS else kind for token, kind in zip(tokens, stated, strict=False)]


def added_tokens(metadata: dict[str, Any]) -> dict[str, int]:
    """The ids of the control and the user-defined tokens."""
    typed = enumerate(token_types(metadata))
    ids = (i for i, kind in typed if kind in (CONTROL, USER_DEFINED))
    return {metadata["tokenizer.ggml.tokens"][i]: i for i in ids}
