"""A block's dense MLP, and how an MLP is split over ranks."""

import math
from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.layers.collectives import ParallelState
from octavo.models.blocks.branch import Branch, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.config.hf import HFConfig, activation_of, unsupported
from octavo.weights.formats import Quantization
from octavo.weights.shard_spec import ShardSpec

# Kernels round a quantised layer's inputs in blocks of this many, so splits between them are exact.
_INPUT_BLOCK = 32


@dataclass(frozen=True)
class MLPSplit:
    """The sharding of an MLP along its intermediate size: `up` by rows and `down` by columns."""

    intermediate_size: int
    group_size: int
    """How many columns of `down` share a scale. No group is split."""
    parts: int
    """How many times `up` has the intermediate size: twice, if it is gated."""

    def obstacle(self, shards: int, name: str = "an MLP") -> str | None:
        size, group = self.intermediate_size, self.group_size
        if -(-size // group) < shards:
            return f"{name} of {size} has too few quantised groups of {group}"
        return None

    def held(self, parallel: ParallelState) -> range:
        """This rank's part of the intermediate size."""
        size, unit = self.intermediate_size, math.lcm(self.group_size, _INPUT_BLOCK)
        return parallel.local_range(
            size, unit if -(-size // unit) >= parallel.shards else self.group_size
        )

    def shard_specs(self, parallel: ParallelState) -> tuple[ShardSpec, ShardSpec]:
        """This rank's parts of `up` and `down`."""
        size, held = self.intermediate_size, self.held(parallel)
        rows = tuple(range(held.start + i * size, held.stop + i * size) for i in range(self.parts))
        return ShardSpec(rows=rows), ShardSpec(columns=held)


class MLP(Branch):
    """Two linear layers with an activation between them, gated or not."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        halves = [a.intermediate_size] * (2 if a.gated else 1)
        self.up = builder.linear(
            names.up,
            a.hidden_size,
            *halves,
            bias=a.mlp_bias,
            activation=a.activation,
            gated=a.gated,
        )
        self.down = builder.linear(names.down, a.intermediate_size, a.hidden_size, bias=a.mlp_bias)

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.up.inputs

    def forward(self, x: ops.Rows) -> Tensor:
        return self.down(self.up(x, self.down.inputs))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split(quantization).obstacle(shards)

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        self.up.shard, self.down.shard = self._split(quantization).shard_specs(parallel)

    def _split(self, quantization: Quantization) -> MLPSplit:
        group = group_size(quantization, *self.down.parts)
        size = self.down.in_features
        return MLPSplit(size, group, sum(self.up.parts.values()) // size)


class ClampedMLP(MLP):
    """A gated MLP whose activation is a clamped SwiGLU."""

    def __init__(self, builder: BlockBuilder, clamp: ops.ClampedSwiGLU) -> None:
        super().__init__(builder.with_architecture(gated=True, activation="identity"))
        self.up.gated = False
        self.clamp = clamp

    def forward(self, x: ops.Rows) -> Tensor:
        return self.down(ops.clamped_swiglu(self.up(x), *self.clamp))


def clamp_of(config: HFConfig) -> ops.ClampedSwiGLU:
    """The activation of a config that has a `swiglu_limit`."""
    if activation_of(config.hidden_act) != "silu":
        raise unsupported("hidden_act", config.hidden_act, "silu, where there is a swiglu_limit")
    if not config.swiglu_limit > 0:
        raise unsupported("swiglu_limit", config.swiglu_limit, "a positive number")
    return ops.ClampedSwiGLU(config.swiglu_limit)
