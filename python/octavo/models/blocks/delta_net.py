"""Gated DeltaNet, as a block's token mixer."""

from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.norm import GatedNorm
from octavo.layers.recurrent import CausalConv, DeltaRule
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, fused_rows, span
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """The sizes of a Gated DeltaNet. Consecutive value heads share a key head and its query."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    kernel_size: int
    output_gate: ops.Activation = "silu"
    interleaved: bool = False
    """Whether a checkpoint has two projections, each holding all of one key head's rows in turn."""


class GatedDeltaNet(Mixer):
    """A convolution, the gated delta rule and a gated norm. Sharded by value heads.

    The two numbers that steer a head's state have a projection of their own, `ba`, which is never
    quantised at load. Published quantised checkpoints leave it out too.
    """

    def __init__(self, builder: BlockBuilder, spec: DeltaNetSpec) -> None:
        super().__init__()
        a, name, heads = builder.architecture, builder.prefix + "linear_attn", spec.value_heads
        self.spec = spec
        self._split = HeadSplit(heads, spec.key_heads, spec.value_size, "value heads", "key heads")
        values = heads * spec.value_size
        channels = 2 * spec.key_heads * spec.key_size + values
        qkvz, ba = (
            tuple(f"linear_attn.in_proj_{part}" for part in parts)
            for parts in ([["qkvz"], ["ba"]] if spec.interleaved else [["qkv", "z"], ["b", "a"]])
        )
        self.qkvz = builder.linear(qkvz, a.hidden_size, channels, values)
        self.ba = builder.linear(ba, a.hidden_size, heads, heads, role="exact")
        self.conv = CausalConv(f"{name}.conv1d", channels, spec.kernel_size, a.activation)
        self.rule = DeltaRule(name, heads, spec.key_size, spec.value_size)
        self.norm = GatedNorm(
            f"{name}.norm",
            spec.value_size,
            spec.value_size,
            a.norm.eps,
            activation=spec.output_gate,
        )
        self.out = builder.linear("linear_attn.out_proj", values, a.hidden_size)
        self._keep_heads(range(heads), range(spec.key_heads))

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        qkv, gate = self.qkvz(x).tensor_split([self.conv.held_channels], dim=1)
        b, a = self.ba(x).chunk(2, dim=1)
        y = self.rule(self.conv(qkv, batch), a, b, batch)
        return self.out(self.norm(y, gate, self.out.inputs))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        heads, key_heads = self._split.held(parallel)
        self._keep_heads(heads, key_heads)
        self.out.shard = ShardSpec(columns=span(heads, self.spec.value_size))

    def _keep_heads(self, heads: range, key_heads: range) -> None:
        """Have the projections give these heads' q, k, v and z in turn, and their b and a."""
        spec = self.spec
        keys = key_heads, spec.key_heads, spec.key_size
        values = heads, spec.value_heads, spec.value_size
        scalars = heads, spec.value_heads, 1
        rows = self._interleaved_rows if spec.interleaved else fused_rows
        self.qkvz.shard = ShardSpec(rows=rows(keys, keys, values, values))
        self.ba.shard = ShardSpec(rows=rows(scalars, scalars))
        self.conv.shard = ShardSpec(rows=fused_rows(keys, keys, values))
        self.rule.heads = heads

    def _interleaved_rows(self, *parts: tuple[range, int, int]) -> tuple[range, ...]:
        """Like `fused_rows`, where the matrix has each key head's share of every part in turn."""
        key_heads = self.spec.key_heads
        stride = sum(count * size for _, count, size in parts) // key_heads
        rows, offset = [], 0
        for held, count, size in parts:
            share = count // key_heads
            firsts = (offset + head // share * stride + head % share * size for head in held)
            rows += [range(first, first + size) for first in firsts]
            offset += share * size
        return tuple(rows)
