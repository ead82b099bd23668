"""Self-attention over the paged KV cache, as a block's token mixer."""

from torch import Tensor

from octavo import ops
from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.query_scale import QueryScale
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, span
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


class Attention(Mixer):
    """Multi-head, grouped-query or multi-query attention, full or windowed. Sharded by heads."""

    _rows_per_query = 1
    """How many heads' worth of rows the projection has for each query head."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        query, key = a.heads * a.head_size, a.kv_heads * a.head_size
        sizes = self._rows_per_query * query, key, key
        self.qkv = builder.linear(names.qkv, a.hidden_size, *sizes, bias=a.qkv_bias)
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
            firsts = paged.heads, paged.heads + paged.kv_heads
            return [heads, *(range(kv_heads.start + i, kv_heads.stop + i) for i in firsts)]
        per_kv_head = paged.heads // paged.kv_heads
        stride = per_kv_head + 2
        queries = [head // per_kv_head * stride + head % per_kv_head for head in heads]
        others = [head * stride + per_kv_head + i for i in (0, 1) for head in kv_heads]
        return [range(head, head + 1) for head in queries + others]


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


class GatedAttention(Attention):
    """Attention whose output is scaled by the sigmoid of a gate.

    A checkpoint's query projection has each head's query and then its gate. The rows are reordered
    as they load, so that all the gates come first.
    """

    _rows_per_query = 2

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__(builder)
        self._keep_rows(range(self.paged.heads), range(self.paged.kv_heads))

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        gate, qkv = self.qkv(x).tensor_split([self.paged.heads * self.paged.head_size], dim=1)
        return self.out(ops.apply_gate(self.paged(qkv, batch), gate))

    def _qkv_heads(self, heads: range, kv_heads: range) -> list[range]:
        gates_and_queries = [2 * head + i for i in (1, 0) for head in heads]
        firsts = 2 * self.paged.heads, 2 * self.paged.heads + self.paged.kv_heads
        keys_and_values = [span(kv_heads, 1, first) for first in firsts]
        return [range(head, head + 1) for head in gates_and_queries] + keys_and_values
