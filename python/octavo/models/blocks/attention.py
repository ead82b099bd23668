"""Self-attention over the paged KV cache, as a block's token mixer."""

from torch import Tensor

from octavo import ops
from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


class Attention(Mixer):
    """Multi-head, grouped-query or multi-query attention, full or windowed. Sharded by heads."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        query, key = a.heads * a.head_size, a.kv_heads * a.head_size
        self.qkv = builder.linear(names.qkv, a.hidden_size, query, key, key, bias=a.qkv_bias)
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
            interleaved=names.interleaved_qkv,
            name=(builder.prefix + names.qkv[0]).rpartition(".")[0],
        )
        self.out = builder.linear(
            names.attention_out, query, a.hidden_size, bias=a.attention_out_bias
        )

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.qkv.inputs

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        return self.out(self.paged(self.qkv(x), batch))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        heads, kv_heads = self.paged.heads, self.paged.kv_heads
        width, group = self.out.in_features // shards, group_size(quantization, *self.out.parts)
        if heads % shards:
            return f"it does not divide the {heads} attention heads"
        if kv_heads % shards and shards % kv_heads:
            return f"it neither divides the {kv_heads} KV heads nor is a multiple of them"
        if width % group and group % width:
            return f"a rank's {width} attention outputs would split quantised groups of {group}"
        return None

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        paged = self.paged
        size, per_kv_head = paged.head_size, paged.heads // paged.kv_heads
        heads = parallel.local_range(paged.heads)
        # With more ranks than KV heads, neighbouring ranks hold the same one.
        kv_heads = range(heads.start // per_kv_head, -(-heads.stop // per_kv_head))
        runs = self._qkv_heads(heads, kv_heads)
        self.qkv.shard = ShardSpec(rows=tuple(range(r.start * size, r.stop * size) for r in runs))
        self.out.shard = ShardSpec(columns=range(heads.start * size, heads.stop * size))
        paged.keep_heads(heads, kv_heads)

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
