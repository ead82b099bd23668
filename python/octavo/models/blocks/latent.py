"""Multi-head latent attention (MLA), as a block's token mixer.

A token's keys and values are linear in one short latent vector, but for a rotary key that all heads
share. Only those two are cached, as one row. Queries are moved into that space, so attention is
over a single KV head whose first channels are also its values.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.grouped_linear import LatentExpansion
from octavo.layers.norm import NormSpec
from octavo.layers.rotary import turning
from octavo.layers.rows import RowAttention, RowStore
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, fused_rows, span
from octavo.models.config.hf import HFConfig, rope_parameters_of, unsupported
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """The sizes and settings of latent attention."""

    query_rank: int | None
    """The width of the queries' own latent vector, or None if they are projected directly."""
    latent_size: int
    nope_size: int
    """The channels of a head's query and key that have no position."""
    rope_size: int
    value_size: int
    scale: float
    interleaved: bool = True
    """Whether rotary pairs neighbouring channels."""
    eps: float = 1e-6
    """That of the latent vectors' norms, which in most families is not the config's."""
    bias: bool = False
    """Whether the projections to the latent vectors, and the output's, have one."""
    module: str = "self_attn"

    @staticmethod
    def of(config: HFConfig, **overrides: Any) -> "LatentSpec":
        """Read DeepSeek's names for the settings. `overrides` add or replace fields."""
        nope, rope = config.qk_nope_head_dim, config.qk_rope_head_dim
        for name in "kv_lora_rank", "qk_nope_head_dim", "v_head_dim":
            if not (size := getattr(config, name)) or size < 0:
                raise unsupported(name, size, "a positive number")
        if rope < 0:
            raise unsupported("qk_rope_head_dim", rope, "zero or more")
        stated = {
            "query_rank": config.q_lora_rank,
            "latent_size": config.kv_lora_rank,
            "nope_size": nope,
            "rope_size": rope,
            "value_size": config.v_head_dim,
            "scale": (nope + rope) ** -0.5 * _sharpening(rope_parameters_of(config)),
            "interleaved": bool(getattr(config, "rope_interleave", True)),
            "bias": getattr(config, "attention_bias", False),
        }
        return LatentSpec(**stated | overrides)


def _sharpening(rope: dict[str, Any]) -> float:
    """YaRN's factor on whole scores, beside the amplitude that it gives the rotary channels."""
    strength, factor = rope.get("mscale_all_dim") or 0, rope.get("factor") or 1
    if rope.get("rope_type", "default") == "default":
        return 1.0
    return (1 + 0.1 * strength * math.log(factor)) ** 2


class LatentAttention(Mixer):
    """Latent attention. Ranks split the heads, and each computes and caches the whole row."""

    def __init__(self, builder: BlockBuilder, spec: LatentSpec) -> None:
        super().__init__()
        a, module = builder.architecture, spec.module
        if not a.causal:
            raise unsupported("is_causal", False, "true, with latent attention")
        self.spec = spec
        self.rotary = builder.rotary if spec.rope_size else None
        if self.rotary and (turned := 2 * len(self.rotary.spec.frequencies)) != spec.rope_size:
            raise unsupported("head_dim", turned, f"qk_rope_head_dim, {spec.rope_size}")
        builder = builder.with_architecture(norm=NormSpec(spec.eps)).with_names(
            unbiased=("q_proj",)
        )
        rank, row = spec.query_rank, spec.latent_size + spec.rope_size
        queries = a.heads * (spec.nope_size + spec.rope_size)
        first = f"{module}.q_a_proj" if rank else f"{module}.q_proj"
        modules = first, f"{module}.kv_a_proj_with_mqa"
        self.down = builder.linear(modules, a.hidden_size, rank or queries, row, bias=spec.bias)
        self.query_norm = builder.norm(f"{module}.q_a_layernorm", rank) if rank else None
        self.query_up = builder.linear(f"{module}.q_b_proj", rank, queries) if rank else None
        self.latent_norm = builder.norm(f"{module}.kv_a_layernorm", spec.latent_size)
        sizes = spec.latent_size, spec.nope_size, spec.value_size
        self.expansion = LatentExpansion(f"{builder.prefix}{module}.kv_b_proj", a.heads, *sizes)
        self.store = RowStore(1, row, window=builder.window, name=builder.prefix + module)
        self.attention = RowAttention(a.heads, 1, row, spec.latent_size, spec.scale)
        values = a.heads * spec.value_size
        self.out = builder.linear(f"{module}.o_proj", values, a.hidden_size, bias=spec.bias)
        self._split = HeadSplit(a.heads, 1, spec.value_size, "attention heads", "latent vector")

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.down.inputs

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        query, row = self.down(x).tensor_split([-self.store.width], dim=1)
        self._cache(row, batch)
        query_latent = None
        if self.query_norm and self.query_up:
            query_latent = self.query_norm(query)
            query = self.query_up(query_latent)
        source = self.store.source(batch, self.select(x, query_latent, batch))
        attended = self.attention(self._absorbed(query, batch), [source], batch)
        return self.out(self.expansion(attended).flatten(1))

    def select(self, x: Any, query_latent: Any, batch: Batch) -> ops.Selection | None:
        """The tokens that each token attends to, or None for all that it sees.

        A sparse form chooses from the block's input and the queries' normed latent vector.
        """
        return None

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        spec, (heads, latent) = self.spec, self._split.held(parallel)
        queries = heads, self._split.heads, spec.nope_size + spec.rope_size
        if self.query_up:
            self.query_up.shard = ShardSpec(rows=fused_rows(queries))
        else:
            self.down.shard = ShardSpec(rows=fused_rows(queries, (latent, 1, self.store.width)))
        self.expansion.keep_groups(heads)
        self.attention.keep_heads(heads, latent)
        self.out.shard = ShardSpec(columns=span(heads, spec.value_size))

    def _cache(self, row: Tensor, batch: Batch) -> None:
        spec = self.spec
        self.store.write(
            row.unsqueeze(1),
            batch,
            norm_size=spec.latent_size,
            weight=self.latent_norm.weight,
            eps=spec.eps,
            rotary_start=spec.latent_size,
            interleaved=spec.interleaved,
            **turning(self.rotary, batch),
        )

    def _absorbed(self, query: Tensor, batch: Batch) -> Tensor:
        """Each head's query in the space of the cached rows, `[tokens, heads, a row's width]`."""
        spec, heads = self.spec, self.attention.heads
        plain, turned = query.unflatten(1, (heads, -1)).tensor_split([spec.nope_size], dim=2)
        shape = len(query), heads, self.store.width
        absorbed = torch.empty(shape, dtype=query.dtype, device=query.device)
        latent, key = absorbed.tensor_split([spec.latent_size], dim=2)
        self.expansion.absorb(plain, latent)
        if spec.rope_size:
            rotation = turning(self.rotary, batch)
            ops.rotate_rows(turned, key, interleaved=spec.interleaved, **rotation)
        return absorbed
