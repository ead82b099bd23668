"""Linear layers, several of a checkpoint's fused into one."""

import math

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.ops.gemm.matmul import pack_fused
from octavo.weights.formats import Quantization, Role
from octavo.weights.loader import Loader
from octavo.weights.shard_spec import WHOLE, ShardSpec


class Linear(Layer):
    """A linear layer, whose outputs are those of one or more of a checkpoint's modules.

    `parts` maps each module's name to its number of outputs, in the order that they are joined.
    If `gated`, the first half of the outputs goes through the activation and scales the second.
    `transposed` weights are stored `[in, out]`, as GPT-2's are. A rank holds only its `shard`.
    Parts whose names end in one of `unbiased` have no bias, though the others do.
    """

    def __init__(
        self,
        in_features: int,
        parts: dict[str, int],
        *,
        bias: bool = False,
        unbiased: tuple[str, ...] = (),
        activation: ops.Activation = "identity",
        gated: bool = False,
        transposed: bool = False,
        role: Role = "block",
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.parts = parts
        self.has_bias = bias
        self.unbiased = unbiased
        self.activation = activation
        self.gated = gated
        self.transposed = transposed
        self.role = role
        self.shard = WHOLE

    @property
    def names(self) -> list[str]:
        return list(self.parts)

    @property
    def weight_count(self) -> int:
        return math.prod(self.shard.shape(sum(self.parts.values()), self.in_features))

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        def part_bytes(name: str, shard: ShardSpec) -> int:
            scheme = quantization.scheme(name, self.role, device)
            shape = shard.shape(self.parts[name], self.in_features)
            return scheme.bytes_of(*shape) if scheme else math.prod(shape) * dtype.itemsize

        return sum(part_bytes(*each) for each in self.shard.by_part(self.parts).items())

    def load(self, loader: Loader) -> None:
        shards = self.shard.by_part(self.parts)
        weights = [self._matrix(loader, name, shard) for name, shard in shards.items()]
        bias = None
        if self.has_bias:
            whole = [self._bias(loader, name) for name in self.parts]
            bias = self.shard.of_bias(torch.cat(whole))
        packed = pack_fused(weights, bias, gated=self.gated)
        self.packed = packed if loader.dtype == torch.float32 else packed.rounding_inputs()

    @property
    def inputs(self) -> ops.InputFormat | None:
        """The 8-bit format of this layer's inputs, to pass as `into` to the layer before it."""
        return self.packed.input_format

    def forward(self, x: ops.Rows, into: ops.InputFormat | None = None) -> ops.Rows:
        if into:
            return ops.linear_and_quantize(x, self.packed, self.activation, into=into)
        return ops.linear(x, self.packed, self.activation)

    def _bias(self, loader: Loader, name: str) -> Tensor:
        if name.endswith(self.unbiased):
            return torch.zeros(self.parts[name], dtype=torch.float32, device=loader.device)
        return loader.vector(f"{name}.bias", self.parts[name])

    def _matrix(self, loader: Loader, name: str, shard: ShardSpec) -> ops.Weight:
        shape = self.parts[name], self.in_features
        return loader.linear(name, *shape, shard=shard, transposed=self.transposed, role=self.role)
