"""A short convolution between two gates, as a block's token mixer."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.recurrent import CausalConv
from octavo.models.blocks.branch import Mixer, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.mlp import MLPSplit
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec


class ShortConv(Mixer):
    """`C * conv(B * x)`, all three from one projection. Sharded by channels, as an MLP is."""

    def __init__(self, builder: BlockBuilder, kernel_size: int, bias: bool) -> None:
        super().__init__()
        width = builder.architecture.hidden_size
        self.projection = builder.linear("conv.in_proj", width, 3 * width, bias=bias)
        self.conv = CausalConv(builder.prefix + "conv.conv", width, kernel_size, bias=bias)
        self.out = builder.linear("conv.out_proj", width, width, bias=bias)

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.projection.inputs

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        before, after, inputs = self.projection(x).chunk(3, dim=1)
        return self.out(self.conv(inputs, batch, before, after))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split(quantization).obstacle(shards, "a convolution")

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        split = self._split(quantization)
        self.projection.shard, self.out.shard = split.shard_specs(parallel)
        self.conv.shard = ShardSpec(rows=(split.held(parallel),))

    def _split(self, quantization: Quantization) -> MLPSplit:
        return MLPSplit(self.out.in_features, group_size(quantization, *self.out.parts), parts=3)
