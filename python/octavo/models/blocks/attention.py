"""Self-attention over the paged KV cache, as a block's token mixer."""

from torch import Tensor

from octavo import ops
from octavo.layers.attention import PagedAttention, SharedCacheAttention
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.query_scale import QueryScale
from octavo.layers.split_norm import QueryKeyNorm
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, span
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


class Attention(Mixer):
    """Multi-head, grouped-query or multi-query attention, full or windowed. Sharded by heads."""

    _query_parts: tuple[int, ...] = (1,)
    """The projections before the keys', each as its heads' worth of rows for a query head."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        query, key = a.heads * a.head_size, a.kv_heads * a.head_size
        sizes = [*(n * query for n in self._query_parts), key, key]
        kept = slice(-1 if a.keys_as_values else None)
        self.qkv = builder.linear(names.qkv[kept], a.hidden_size, *sizes[kept], bias=a.qkv_bias)
        self.paged = PagedAttention(
            a.heads,
            a.kv_heads,
            a.head_size,
            scale=a.head_size**-0.5 if a.attention_scale is None else a.attention_scale,
            rotary=builder.rotary,
            causal=a.causal,
            window=builder.window,
            soft_cap=a.attention_cap,
            alibi_slopes=a.alibi_slopes,
            head_norms=tuple(
                builder.norm(n, a.head_size) for n in names.head_norms if a.head_norms
            ),
            sinks=a.attention_sinks,
            value_norm=a.value_norm,
            keys_as_values=a.keys_as_values,
            interleaved=names.interleaved_qkv,
            name=(builder.prefix + names.qkv[0]).rpartition(".")[0],
        )
        self.out = builder.linear(
            names.attention_out, query, a.hidden_size, bias=a.attention_out_bias
        )
        self._split = HeadSplit(a.heads, a.kv_heads, a.head_size, "attention heads", "KV heads")

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.qkv.inputs

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        return self.out(self.paged(self.qkv(x), batch))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        heads, kv_heads = self._split.held(parallel)
        self._keep_rows(heads, kv_heads)
        self.out.shard = ShardSpec(columns=span(heads, self.paged.head_size))
        self.paged.keep_heads(heads, kv_heads)

    def _keep_rows(self, heads: range, kv_heads: range) -> None:
        runs = self._qkv_heads(heads, kv_heads)
        self.qkv.shard = ShardSpec(rows=tuple(span(run, self.paged.head_size) for run in runs))

    def _qkv_heads(self, heads: range, kv_heads: range) -> list[range]:
        """Where these queries, keys and values lie in the fused projection, counted in heads."""
        paged = self.paged
        if not paged.interleaved:
            return [heads, *self._keys_and_values(kv_heads)]
        per_kv_head = paged.heads // paged.kv_heads
        stride = per_kv_head + 2
        queries = [head // per_kv_head * stride + head % per_kv_head for head in heads]
        others = [head * stride + per_kv_head + i for i in (0, 1) for head in kv_heads]
        return [range(head, head + 1) for head in queries + others]

    def _keys_and_values(self, kv_heads: range) -> list[range]:
        paged = self.paged
        first, parts = sum(self._query_parts) * paged.heads, 1 if paged.keys_as_values else 2
        return [span(kv_heads, 1, first + part * paged.kv_heads) for part in range(parts)]


class ScaledQueryAttention(Attention):
    """Attention whose queries are scaled by their position. It may have no norms of its heads."""

    def __init__(self, builder: BlockBuilder, scale: QueryScale) -> None:
        super().__init__(builder)
        self.scale = scale

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        qkv = self.qkv(x)
        query = qkv[:, : self.paged.heads * self.paged.head_size]
        ops.copy(query, self.scale(query, batch.positions))
        return self.out(self.paged(qkv, batch))


class WholeNormAttention(Attention):
    """Attention whose queries, and whose keys, are normalised over all their heads together."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__(builder)
        a, names = builder.architecture, (builder.prefix + n for n in builder.names.head_norms)
        widths = a.heads * a.head_size, a.kv_heads * a.head_size
        self.norm = QueryKeyNorm(dict(zip(names, widths, strict=True)), a.norm.eps)

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        return self.out(self.paged(self.norm(self.qkv(x)), batch))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        super().keep_shard(parallel, quantization)
        queries, keys = (span(held, self.paged.head_size) for held in self._split.held(parallel))
        self.norm.keep_columns(queries, keys, parallel)


class QueryOnlyAttention(Mixer):
    """Attention that computes no keys or values, and reads those that `source` has cached."""

    def __init__(self, builder: BlockBuilder, source: Attention) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        width, norm = a.heads * a.head_size, builder.norm(names.head_norms[0], a.head_size)
        self.query = builder.linear(names.qkv[0], a.hidden_size, width, bias=a.qkv_bias)
        self.shared = SharedCacheAttention(source.paged, norm if a.head_norms else None)
        self.out = builder.linear(
            names.attention_out, width, a.hidden_size, bias=a.attention_out_bias
        )
        self._split = source._split

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.query.inputs

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        return self.out(self.shared(self.query(x), batch))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        held = span(self._split.held(parallel)[0], self._split.head_size)
        self.query.shard, self.out.shard = ShardSpec(rows=(held,)), ShardSpec(columns=held)


class GateFirstAttention(Attention):
    """Attention whose output is scaled by the sigmoid of a gate, the first of four projections."""

    _query_parts: tuple[int, ...] = 1, 1

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        gate, qkv = self.qkv(x).tensor_split([self.paged.heads * self.paged.head_size], dim=1)
        heads = self.paged(qkv, batch)
        return self.out(ops.gate_rows(heads[:, None], gate[:, None], into=self.out.inputs))

    def _qkv_heads(self, heads: range, kv_heads: range) -> list[range]:
        return [heads, span(heads, 1, self.paged.heads), *self._keys_and_values(kv_heads)]


class GatedAttention(GateFirstAttention):
    """Gated attention whose query projection has each head's query and then its gate.

    The rows are reordered as they load, so that all the gates come first.
    """

    _query_parts = (2,)

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__(builder)
        self._keep_rows(range(self.paged.heads), range(self.paged.kv_heads))

    def _qkv_heads(self, heads: range, kv_heads: range) -> list[range]:
        gates_and_queries = [2 * head + i for i in (1, 0) for head in heads]
        own = [range(head, head + 1) for head in gates_and_queries]
        return own + self._keys_and_values(kv_heads)
