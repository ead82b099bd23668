"""Kimi's delta attention (KDA), as a block's token mixer."""

from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.norm import GatedNorm
from octavo.layers.recurrent import ChannelDeltaRule, JoinedConv
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, fused_rows, span
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec

KDA_NAMES = {r"\.self_attn\.forget_gate\.": ".self_attn."}
"""`Names.respelled` for the module in which transformers gathers the decay's parameters."""


@dataclass(frozen=True, kw_only=True)
class KDASpec:
    """The sizes of Kimi's delta attention. Keys, values and both low ranks have the head's size."""

    heads: int
    head_size: int
    kernel_size: int
    lower_bound: float
    """That of a decay's logarithm, or 0 for none."""


class KimiDeltaAttention(Mixer):
    """A convolution, a delta rule with a decay for each channel, and a gated norm. Split by heads.

    The decays and the output's gate have projections of low rank, whose first halves every rank
    holds whole. What steers the state is never quantised at load.
    """

    def __init__(self, builder: BlockBuilder, spec: KDASpec) -> None:
        super().__init__()
        a, name = builder.architecture, builder.prefix + "self_attn"
        heads, size, width = spec.heads, spec.head_size, spec.heads * spec.head_size
        self.spec = spec
        self._split = HeadSplit(heads, heads, size, "KDA heads", "key heads")
        qkv, narrow = (
            tuple(f"self_attn.{part}_proj" for part in parts)
            for parts in (["q", "k", "v"], ["f_a", "g_a", "b"])
        )
        self.qkv = builder.linear(qkv, a.hidden_size, width, width, width)
        self.narrow = builder.linear(narrow, a.hidden_size, size, size, heads, role="exact")
        self.decay = builder.linear("self_attn.f_b_proj", size, width, role="exact")
        self.gate = builder.linear("self_attn.g_b_proj", size, width)
        self.conv = JoinedConv(f"{name}.conv1d", 3 * width, spec.kernel_size, a.activation)
        self.rule = ChannelDeltaRule(name, heads, size, spec.lower_bound)
        self.norm = GatedNorm(f"{name}.o_norm", size, size, a.norm.eps, activation="sigmoid")
        self.out = builder.linear("self_attn.o_proj", width, a.hidden_size)

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        size = self.spec.head_size
        decay, gate, beta = self.narrow(x).tensor_split([size, 2 * size], dim=1)
        mixed = self.rule(self.conv(self.qkv(x), batch), self.decay(decay), beta, batch)
        return self.out(self.norm(mixed, self.gate(gate)))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        spec, (heads, _) = self.spec, self._split.held(parallel)
        own, low_ranks = (heads, spec.heads, spec.head_size), (range(2), 2, spec.head_size)
        self.qkv.shard = self.conv.shard = ShardSpec(rows=fused_rows(own, own, own))
        self.narrow.shard = ShardSpec(rows=fused_rows(low_ranks, (heads, spec.heads, 1)))
        self.decay.shard = self.gate.shard = ShardSpec(rows=fused_rows(own))
        self.rule.heads = heads
        self.out.shard = ShardSpec(columns=span(heads, spec.head_size))
