"""The scales of an FP8 KV cache, which checkpoints of any format keep beside their attention."""

import torch
from torch import Tensor

from octavo.weights.formats.base import Module

_NAMES = [
    ("k_scale", "v_scale"),
    ("kv_scale", "kv_scale"),
    ("k_proj.k_scale", "v_proj.v_scale"),
    ("k_proj.output_scale", "v_proj.output_scale"),
]


def read_kv_scales(attention: Module, kv_heads: int) -> Tensor | None:
    """The `[2, kv_heads]` scales of keys and values, or None if the checkpoint has none."""
    for unused in "q_scale", "prob_scale":  # Queries and probabilities are never quantised here.
        if attention.has(unused):
            attention.scales(unused, *attention.peek(unused).shape)
    for zero_point in "q_zero_point", "k_zero_point", "v_zero_point":
        attention.drop_zeros(zero_point)

    def read(name: str) -> Tensor:
        heads = 1 if attention.peek(name).numel() == 1 else kv_heads
        return attention.divisors(name, heads, 1, 1).flatten().expand(kv_heads)

    for names in _NAMES:
        if any(map(attention.has, names)):
            return torch.stack([read(name) for name in names])
    return None
