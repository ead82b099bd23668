"""RMSNorm and LayerNorm, fused with the residual addition before them."""

from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.weights.loader import Loader


@dataclass(frozen=True)
class NormSpec:
    eps: float
    center: bool = False
    """LayerNorm, not RMSNorm."""
    bias: bool = False


class Norm(Layer):
    def __init__(self, name: str, width: int, spec: NormSpec) -> None:
        super().__init__()
        self.name = name
        self.width = width
        self.spec = spec

    @property
    def weight_count(self) -> int:
        return self.width

    def load(self, loader: Loader) -> None:
        self.weight = loader.vector(f"{self.name}.weight", self.width)
        self.bias = loader.vector(f"{self.name}.bias", self.width) if self.spec.bias else None

    def forward(self, residual: Tensor, branch: Tensor | None) -> Tensor:
        """Add the last branch's output to the residual stream, in place, and normalise that."""
        x, into = (residual, None) if branch is None else (branch, residual)
        return ops.norm(
            x, self.weight, self.bias, eps=self.spec.eps, center=self.spec.center, residual=into
        )
