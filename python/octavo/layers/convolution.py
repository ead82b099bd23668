"""Convolutions, as linear layers."""

import math

from octavo import ops
from octavo.layers.linear import Linear
from octavo.weights.loader import Loader
from octavo.weights.shard_spec import ShardSpec


class Convolution(Linear):
    """A convolution whose caller unfolds the input: each row is one `window`, flattened."""

    def __init__(
        self,
        name: str,
        window: tuple[int, ...],
        outputs: int,
        *,
        bias: bool = True,
        activation: ops.Activation = "identity",
    ) -> None:
        super().__init__(
            math.prod(window), {name: outputs}, bias=bias, activation=activation, role="exact"
        )
        self._window = window

    def _matrix(self, loader: Loader, name: str, shard: ShardSpec) -> ops.Weight:
        kernel = loader.tensor(f"{name}.weight", self.parts[name], *self._window)
        return kernel.flatten(1).to(loader.device, loader.dtype)
