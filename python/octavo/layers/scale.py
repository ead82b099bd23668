"""Multiplying activations by one number."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.ops.runtime.devices import activation_dtype
from octavo.weights.loader import Loader


class Scale(Layer):
    """A factor on rows of `width`, which a checkpoint stores as the one-element tensor `name`."""

    def __init__(self, name: str, width: int) -> None:
        super().__init__()
        self.name = name
        self.width = width

    @property
    def weight_count(self) -> int:
        return self.width

    def load(self, loader: Loader) -> None:
        dtype = activation_dtype(loader.dtype, loader.device)
        self._row = loader.vector(self.name, 1).to(dtype).repeat(self.width)

    def forward(self, x: Tensor) -> Tensor:
        return ops.apply_gate(x, self._row.expand(x.shape), "identity")
