"""Linear layers, several of a checkpoint's fused into one."""

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.weights.loader import Loader


class Linear(Layer):
    """`parts` maps each module of the checkpoint to its number of outputs; they are concatenated.

    If `gated`, the first half of the outputs goes through the activation and scales the second.
    `transposed` weights are stored `[in, out]`, as GPT-2's are.
    """

    def __init__(
        self,
        in_features: int,
        parts: dict[str, int],
        *,
        bias: bool = False,
        activation: ops.Activation = "identity",
        gated: bool = False,
        transposed: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.parts = parts
        self.has_bias = bias
        self.activation = activation
        self.gated = gated
        self.transposed = transposed

    @property
    def weight_count(self) -> int:
        return self.in_features * sum(self.parts.values())

    def load(self, loader: Loader) -> None:
        weights = [self._matrix(loader, name, size) for name, size in self.parts.items()]
        bias = None
        if self.has_bias:
            bias = torch.cat([loader.vector(f"{n}.bias", size) for n, size in self.parts.items()])
        self.packed = ops.pack_linear(ops.concatenate(weights), bias, gated=self.gated)

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.packed, self.activation)

    def _matrix(self, loader: Loader, name: str, size: int) -> ops.Weight:
        return loader.linear(name, size, self.in_features, transposed=self.transposed)
