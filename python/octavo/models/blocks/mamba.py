"""Mamba-2, as a block's token mixer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import SINGLE_RANK, ParallelState
from octavo.layers.norm import GatedNorm
from octavo.layers.recurrent import CausalConv, SelectiveScan
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.heads import HeadSplit, fused_rows, span
from octavo.ops.runtime.callbacks import callback
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


@dataclass(frozen=True, kw_only=True)
class MambaSpec:
    """The sizes and settings of a Mamba-2 mixer. A group is the heads that share B and C."""

    module: str
    """The mixer's name within a block."""
    heads: int
    groups: int
    head_size: int
    state_size: int
    kernel_size: int
    activation: ops.Activation
    bias: bool
    conv_bias: bool
    step_limits: tuple[float, float]


class Mamba2(Mixer):
    """A convolution, the selective scan and a gated norm of each group. Sharded by heads."""

    def __init__(self, builder: BlockBuilder, spec: MambaSpec) -> None:
        super().__init__()
        a, name = builder.architecture, builder.prefix + spec.module
        self.spec = spec
        self._split = HeadSplit(
            spec.heads, spec.groups, spec.head_size, "Mamba heads", "Mamba groups"
        )
        self._parallel = SINGLE_RANK
        width = spec.heads * spec.head_size
        channels = width + 2 * spec.groups * spec.state_size
        self.projection = builder.linear(
            f"{spec.module}.in_proj", a.hidden_size, width, channels, spec.heads, bias=spec.bias
        )
        self.conv = CausalConv(
            f"{name}.conv1d", channels, spec.kernel_size, spec.activation, bias=spec.conv_bias
        )
        self.scan = SelectiveScan(
            name, spec.heads, spec.state_size, spec.head_size, spec.step_limits
        )
        self.norm = GatedNorm(
            f"{name}.norm", width, width // spec.groups, a.norm.eps, gate_first=True
        )
        self.out = builder.linear(f"{spec.module}.out_proj", width, a.hidden_size, bias=spec.bias)

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.projection.inputs

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        heads = len(self.scan.heads)
        sizes = [heads * self.spec.head_size, self.conv.held_channels, heads]
        gate, xbc, steps = self.projection(x).split(sizes, dim=1)
        y = self.scan(self.conv(xbc, batch), steps, batch)
        splits_groups = self._parallel.shards > self.spec.groups
        if splits_groups:
            return self.out(self._norm_across_ranks(y, gate))
        return self.out(self.norm(y, gate, self.out.inputs))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split.obstacle(shards, group_size(quantization, *self.out.parts))

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        spec, (heads, groups) = self.spec, self._split.held(parallel)
        inner, shared = (heads, spec.heads, spec.head_size), (groups, spec.groups, spec.state_size)
        steps = heads, spec.heads, 1
        self.projection.shard = ShardSpec(rows=fused_rows(inner, inner, shared, shared, steps))
        self.conv.shard = ShardSpec(rows=fused_rows(inner, shared, shared))
        self.scan.heads = heads
        self.norm.shard = ShardSpec(rows=(span(groups, self.norm.group_size),))
        self.out.shard = ShardSpec(columns=span(heads, spec.head_size))
        self._parallel = parallel

    def _norm_across_ranks(self, y: Tensor, gate: Tensor) -> Tensor:
        """The ranks that share a group each gather it, normalise it, and keep their own part."""
        whole = torch.empty(len(y), 2, self.norm.group_size, dtype=y.dtype, device=y.device)
        callback(self._gather_group, whole, y, gate)
        normed = self.norm(*whole.unbind(1)).split(y.shape[1], dim=1)
        return normed[self._parallel.shard % len(normed)]

    def _gather_group(self, whole: Tensor, y: Tensor, gate: Tensor) -> None:
        pieces = self._parallel.all_gather(torch.stack([y, gate], dim=1))
        sharers = len(pieces) // self.spec.groups
        first = self._parallel.shard // sharers * sharers
        torch.cat(pieces[first : first + sharers], dim=2, out=whole)
