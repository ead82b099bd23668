"""Gated attention to the groups of tokens that an indexer selects by their mean keys."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.norm import Norm
from octavo.layers.pooling import PooledCache
from octavo.layers.rotary import turning
from octavo.layers.rows import RowAttention, RowStore
from octavo.layers.sparse import TopEntries
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, span
from octavo.models.config.hf import unsupported
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


@dataclass(frozen=True, kw_only=True)
class MeanIndexerSpec:
    """The sizes of an indexer whose entries are the means of `ratio` tokens' keys."""

    heads: int
    head_size: int
    ratio: int
    budget: int
    """How many tokens of whole groups it selects. The unfinished group comes on top."""


class MeanIndexer(nn.Module):
    """Scores a group by how all heads' queries match its mean key. Every rank holds it whole."""

    def __init__(self, builder: BlockBuilder, spec: MeanIndexerSpec) -> None:
        super().__init__()
        module, size = "self_attn.indexer", spec.head_size
        self.spec = spec
        self.projection = builder.linear(
            f"{module}.index_qk_proj",
            builder.architecture.hidden_size,
            (spec.heads + 1) * size,
            role="exact",
        )
        self.query_norm = builder.norm(f"{module}.q_layernorm", size)
        key_norm = builder.norm(f"{module}.k_layernorm", size)
        self.keys = PooledCache(size, spec.ratio, norm=key_norm, rotary=builder.rotary)
        self.best = TopEntries(spec.heads, size, spec.budget // spec.ratio, expand=True, tail=True)

    def forward(self, x: Tensor, batch: Batch) -> ops.Selection:
        spec, keys = self.spec, self.keys
        query, key = self.projection(x).tensor_split([-spec.head_size], dim=1)
        query = query.unflatten(1, (spec.heads, -1))
        ops.rotate_rows(query, query, **_normed(self.query_norm), **turning(keys.rotary, batch))
        keys(key, None, batch)
        return self.best(query, None, keys.source(batch), batch)


class IndexedGatedAttention(Mixer):
    """`GatedAttention` to the tokens that a `MeanIndexer` selects. Sharded by heads."""

    def __init__(self, builder: BlockBuilder, spec: MeanIndexerSpec) -> None:
        super().__init__()
        a, names, size = builder.architecture, builder.names, builder.architecture.head_size
        if not a.causal:
            raise unsupported("is_causal", False, "true, with an indexer")
        self._split = HeadSplit(a.heads, a.kv_heads, size, "attention heads", "KV heads")
        query, key = a.heads * size, a.kv_heads * size
        self.qkv = builder.linear(names.qkv, a.hidden_size, 2 * query, key, key, bias=a.qkv_bias)
        self.query_norm, self.key_norm = (builder.norm(name, size) for name in names.head_norms)
        self.rotary = builder.rotary
        self.indexer = MeanIndexer(builder, spec)
        module = f"{builder.prefix}self_attn"
        self.keys = RowStore(a.kv_heads, size, name=module)
        self.values = RowStore(a.kv_heads, size, name=module, holds_values=True)
        self.attention = RowAttention(a.heads, a.kv_heads, size, size, size**-0.5)
        self.out = builder.linear(
            names.attention_out, query, a.hidden_size, bias=a.attention_out_bias
        )

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        heads, kv_heads = self.attention.heads, self.attention.kv_heads
        projected = self.qkv(x).unflatten(1, (-1, self._split.head_size))
        pairs, key, value = projected.split([2 * heads, kv_heads, kv_heads], dim=1)
        query, gate = pairs.unflatten(1, (heads, 2)).unbind(2)
        rotation = turning(self.rotary, batch)
        ops.rotate_rows(query, query, **_normed(self.query_norm), **rotation)
        self.keys.write(key, batch, **_normed(self.key_norm), **rotation)
        self.values.write(value, batch)
        source = self.keys.source(batch, self.indexer(x, batch), self.values)
        return self.out(ops.apply_gate(self.attention(query, [source], batch), gate).flatten(1))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        split, size = self._split, self._split.head_size
        heads, kv_heads = split.held(parallel)
        firsts = ((2 * split.heads + part * split.groups) * size for part in range(2))
        rows = span(heads, 2 * size), *(span(kv_heads, size, first) for first in firsts)
        self.qkv.shard, self.out.shard = ShardSpec(rows=rows), ShardSpec(columns=span(heads, size))
        self.keys.keep_heads(kv_heads)
        self.values.keep_heads(kv_heads)
        self.attention.keep_heads(heads, kv_heads)


def _normed(norm: Norm) -> dict[str, Any]:
    """The arguments with which `ops.rotate_rows` applies a norm to whole heads."""
    return {"norm_size": norm.width, "weight": norm.weight, "eps": norm.spec.eps}
