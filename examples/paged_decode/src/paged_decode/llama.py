"""Llama's forward pass over a flat batch of tokens, with keys and values in a paged cache."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from octavo import ops

BLOCK_SIZE = 16


class ScheduledBatch(NamedTuple):
    """The new tokens of several sequences, end to end. All are int32."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    query_starts: Tensor
    lengths: Tensor
    block_tables: Tensor


class Llama:
    """In float32, for checkpoints with no biases and plain rotary."""

    def __init__(self, folder: Path, blocks: int, device: str) -> None:
        config = json.loads((folder / "config.json").read_text())
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if config["model_type"] != "llama" or rope.get("rope_type", "default") != "default":
            raise ValueError("this example runs only Llama checkpoints with unscaled rotary")
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.eps = config["rms_norm_eps"]

        weights: dict[str, Tensor] = {}
        for file in folder.glob("*.safetensors"):
            weights |= {name: value.float() for name, value in load_file(file, device).items()}
        self.table, self.norm = weights["model.embed_tokens.weight"], weights["model.norm.weight"]
        self.head = ops.pack_linear(weights.get("lm_head.weight", self.table))
        sizes = blocks, self.kv_heads, BLOCK_SIZE, self.head_size
        self.layers = [
            _Layer(weights, index, ops.allocate_kv_cache(*sizes, torch.float32, device))
            for index in range(config["num_hidden_layers"])
        ]

        theta = rope.get("rope_theta") or config["rope_theta"]
        rates = theta ** -(torch.arange(0, self.head_size, 2) / self.head_size)
        angles = torch.outer(torch.arange(config["max_position_embeddings"]), rates)
        self.cos_sin = torch.cat([angles.cos(), angles.sin()], 1).to(device)

    def __call__(self, step: ScheduledBatch) -> Tensor:
        """The logits after each sequence's last token."""
        x = self.table[step.tokens]
        residual = torch.zeros_like(x)
        for layer in self.layers:
            ops.fused_add_rms_norm(x, residual, layer.attention_norm, self.eps)
            x = ops.linear(self._attend(layer, ops.linear(x, layer.qkv), step), layer.output)
            ops.fused_add_rms_norm(x, residual, layer.mlp_norm, self.eps)
            hidden = x.new_empty(len(x), layer.down.in_features)
            ops.silu_and_mul(hidden, ops.linear(x, layer.gate_up))
            x = ops.linear(hidden, layer.down)
        last = (x + residual)[step.query_starts[1:] - 1]
        ops.rms_norm(last, last, self.norm, self.eps)
        return ops.linear(last, self.head)

    def _attend(self, layer: "_Layer", qkv: Tensor, step: ScheduledBatch) -> Tensor:
        heads = qkv.unflatten(1, (-1, self.head_size))
        query, key, value = heads.split([self.heads, self.kv_heads, self.kv_heads], 1)
        ops.rotary_embedding(step.positions, query, key, self.head_size, self.cos_sin, True)
        ops.reshape_and_cache(key, value, *layer.cache, step.slots)
        out = query.new_empty(query.shape)
        ops.paged_attention(
            out,
            query,
            *layer.cache,
            self.kv_heads,
            self.head_size**-0.5,
            step.block_tables,
            step.lengths,
            BLOCK_SIZE,
            len(self.cos_sin),
            query_start_loc=step.query_starts,
        )
        return out.flatten(1)


class _Layer:
    def __init__(self, weights: dict[str, Tensor], index: int, cache: tuple[Tensor, Tensor]):
        def joined(*names: str) -> Tensor:
            return torch.cat([weights.pop(f"model.layers.{index}.{name}.weight") for name in names])

        self.attention_norm = joined("input_layernorm")
        self.qkv = ops.pack_linear(joined(*(f"self_attn.{part}_proj" for part in "qkv")))
        self.output = ops.pack_linear(joined("self_attn.o_proj"))
        self.mlp_norm = joined("post_attention_layernorm")
        self.gate_up = ops.pack_linear(joined("mlp.gate_proj", "mlp.up_proj"))
        self.down = ops.pack_linear(joined("mlp.down_proj"))
        self.cache = cache
