"""DeepSeek-V4's attention, as a block's token mixer.

One row is the key and the value of every head. A token attends to the rows of a short window and,
in most layers, to entries that each pool a group of tokens: to all of them, or to those that an
indexer selects. A row's last channels are rotated, so the output is rotated back.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.grouped_linear import GroupedLinear
from octavo.layers.pooling import PooledCache
from octavo.layers.rotary import turning
from octavo.layers.rows import RowAttention, RowStore
from octavo.layers.sparse import TopEntries
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import span
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec

_COMPRESSOR, _INDEXER = "self_attn.compressor", "self_attn.compressor.indexer"


@dataclass(frozen=True)
class IndexSpec:
    """The sizes of an indexer, and how many entries it selects."""

    heads: int
    head_size: int
    top_k: int


@dataclass(frozen=True, kw_only=True)
class CompressedSpec:
    """The sizes and settings of one layer's attention."""

    window: int
    query_rank: int
    groups: int
    """The groups of neighbouring heads, each of which has its own first output projection."""
    output_rank: int
    """The width of that projection's result, for each group."""
    ratio: int = 0
    """The tokens that are pooled into an entry; 0 if the layer has only its window."""
    index: IndexSpec | None = None
    """With an indexer, each entry also pools the group before its own."""


class CompressedAttention(Mixer):
    """Ranks split the heads. Each computes and caches all rows and entries, and selects alike."""

    def __init__(self, builder: BlockBuilder, spec: CompressedSpec) -> None:
        super().__init__()
        a, index, name = builder.architecture, spec.index, builder.prefix + "self_attn"
        self.spec, self.rotary, size = spec, builder.rotary, a.head_size
        self._heads, self._group_heads = a.heads, a.heads // spec.groups
        down = "self_attn.q_a_proj", "self_attn.kv_proj"
        self.down = builder.linear(down, a.hidden_size, spec.query_rank, size)
        self.query_norm = builder.norm("self_attn.q_a_norm", spec.query_rank)
        queries = {"self_attn.q_b_proj": a.heads * size}
        if index:
            queries[f"{_INDEXER}.q_b_proj"] = index.heads * index.head_size
        self.query_up = builder.linear(tuple(queries), spec.query_rank, *queries.values())
        self.row_norm = builder.norm("self_attn.kv_norm", size)
        self.store = RowStore(1, size, window=spec.window)
        self.entries = _compressor(builder, _COMPRESSOR, size, spec) if spec.ratio else None
        self.index_keys = _compressor(builder, _INDEXER, index.head_size, spec) if index else None

        pooled = {
            f"{module}.{part}": cache.channels
            for module, cache in ((_COMPRESSOR, self.entries), (_INDEXER, self.index_keys))
            for part in ("kv_proj", "gate_proj")
            if cache
        }
        if index:
            pooled[f"{_INDEXER}.scorer.weights_proj"] = index.heads
            self.best = TopEntries(index.heads, index.head_size, index.top_k)
        self._pooled_widths = list(pooled.values())
        if pooled:  # Their publisher keeps these in 16 bits.
            self.to_pooled = builder.linear(
                tuple(pooled), a.hidden_size, *pooled.values(), role="exact"
            )

        self.attention = RowAttention(a.heads, 1, size, size, size**-0.5, sinks=f"{name}.sinks")
        rank = spec.output_rank
        self.narrow = GroupedLinear(f"{name}.o_a_proj", spec.groups, self._group_heads * size, rank)
        self.out = builder.linear("self_attn.o_b_proj", spec.groups * rank, a.hidden_size)

    def forward(self, x: Any, batch: Batch) -> Tensor:
        size, heads, norm = self.store.width, self.attention.heads, self.row_norm
        latent, row = self.down(x).tensor_split([-size], dim=1)
        query, index_query = self.query_up(self.query_norm(latent)).tensor_split([heads * size], 1)
        query = query.unflatten(1, (heads, size))
        normed = {"norm_size": size, "eps": norm.spec.eps, **self._rotation(size, batch)}
        ops.rotate_rows(query, query, **normed)
        self.store.write(row.unsqueeze(1), batch, weight=norm.weight, **normed)

        sources = [self.store.source(batch)]
        if self.entries:
            values, gates, *of_indexer = self.to_pooled(x).split(self._pooled_widths, dim=1)
            self.entries(values, gates, batch)
            selection = self._select(index_query, of_indexer, batch)
            sources.append(self.entries.source(batch, selection))
        attended = self.attention(query, sources, batch)
        ops.rotate_rows(attended, attended, inverse=True, **self._rotation(size, batch))
        by_group = attended.flatten(1).unflatten(1, (-1, min(heads, self._group_heads) * size))
        return self.out(self.narrow(by_group).flatten(1))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        groups, (each, left) = self.spec.groups, divmod(self._heads, shards)
        if left or (groups % shards and shards % groups):
            return f"it does not split {self._heads} attention heads in {groups} groups evenly"
        for name, columns in (
            (self.narrow.name, each * self.store.width),
            (self.out.names[0], max(groups // shards, 1) * self.spec.output_rank),
        ):
            if columns % (unit := group_size(quantization, name)):
                return f"attention's output would be split within a quantised group of {unit}"
        return None

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        """Ranks that share a group each project their own heads of it. All that follows is linear,
        so the sum of the ranks' outputs also adds up those parts.
        """
        heads, size, per_group = (
            parallel.local_range(self._heads),
            self.store.width,
            self._group_heads,
        )
        groups = range(heads.start // per_group, -(-heads.stop // per_group))
        of_indexer = range(self._heads * size, sum(self.query_up.parts.values()))
        self.query_up.shard = ShardSpec(rows=tuple(filter(None, (span(heads, size), of_indexer))))
        self.attention.keep_heads(heads, range(1))
        first = heads.start % per_group
        within = span(range(first, first + len(heads)), size) if len(heads) < per_group else None
        self.narrow.keep_groups(groups, within)
        self.out.shard = ShardSpec(columns=span(groups, self.spec.output_rank))

    def _select(self, query: Tensor, inputs: list[Tensor], batch: Batch) -> ops.Selection | None:
        """Cache the indexer's keys, if there is one, and choose each token's entries."""
        if not (self.index_keys and (index := self.spec.index)):
            return None
        keys, gates, weights = inputs
        self.index_keys(keys, gates, batch)
        query = query.unflatten(1, (index.heads, index.head_size))
        ops.rotate_rows(query, query, **self._rotation(index.head_size, batch))
        return self.best(query, weights, self.index_keys.source(batch), batch)

    def _rotation(self, width: int, batch: Batch) -> dict[str, Any]:
        """The arguments with which `ops.rotate_rows` turns the last of so many channels."""
        angles = turning(self.rotary, batch)
        return angles | {"rotary_start": width - angles["cos_sin"].shape[1], "interleaved": True}


def _compressor(
    builder: BlockBuilder, module: str, width: int, spec: CompressedSpec
) -> PooledCache:
    return PooledCache(
        width,
        spec.ratio,
        gated=True,
        overlap=spec.index is not None,
        position_bias=f"{builder.prefix}{module}.position_bias",
        norm=builder.norm(f"{module}.kv_norm", width),
        rotary=builder.rotary,
        interleaved=True,
        trailing=True,
    )
