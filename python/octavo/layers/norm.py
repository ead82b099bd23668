"""RMSNorm and LayerNorm, fused with the residual addition before them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.weights.loader import Loader
from octavo.weights.shard_spec import WHOLE


@dataclass(frozen=True)
class NormSpec:
    """The settings of a norm. The defaults give RMSNorm with a weight."""

    eps: float
    center: bool = False
    """Whether the mean is subtracted, as in LayerNorm."""
    weight: bool = True
    bias: bool = False
    weight_offset: float = 0.0
    """A constant added to the stored weight: Gemma stores the weight minus one."""
    branch_scale: float = 1.0
    """A factor on each branch's output as it is added to the residual stream."""


def layer_norm(eps: float) -> NormSpec:
    """The usual LayerNorm, with a weight and a bias."""
    return NormSpec(eps, center=True, bias=True)


class Norm(Layer):
    """RMSNorm or LayerNorm over the last dimension."""

    def __init__(self, name: str, width: int, spec: NormSpec) -> None:
        super().__init__()
        self.name = name
        self.width = width
        self.spec = spec

    @property
    def weight_count(self) -> int:
        return self.width

    def load(self, loader: Loader) -> None:
        spec = self.spec
        if spec.weight:
            self.weight = loader.vector(f"{self.name}.weight", self.width) + spec.weight_offset
        else:
            self.weight = torch.ones(self.width, dtype=torch.float32, device=loader.device)
        self.bias = loader.vector(f"{self.name}.bias", self.width) if spec.bias else None

    def forward(
        self, residual: Tensor, branch: Tensor | None = None, into: ops.InputFormat | None = None
    ) -> ops.Rows:
        """Add the last branch's output to the residual stream, in place, and normalise that.

        The result is quantised if `into` names a format.
        """
        x, stream = (residual, None) if branch is None else (branch, residual)
        return self._weights.rows(x, stream, self.spec.branch_scale, into)

    def add_to(self, residual: Tensor, branch: Tensor) -> None:
        """Add this norm of a branch's output to the residual stream, using that output up."""
        ops.add_normed(residual, branch, self._weights)

    def around(
        self, inner: "Norm", residual: Tensor, branch: Tensor, into: ops.InputFormat | None = None
    ) -> ops.Rows:
        """`forward`, of a branch's output that first passes through the `inner` norm."""
        norms = inner._weights, self._weights
        return ops.sandwich_norm(residual, branch, *norms, self.spec.branch_scale, into)

    @property
    def _weights(self) -> ops.NormWeights:
        return ops.NormWeights(self.weight, self.bias, self.spec.eps, self.spec.center)


class GatedNorm(Layer):
    """RMSNorm of each `group_size` columns, with a gate after it or, if `gate_first`, before.

    A weight as wide as one group serves them all. A rank holds only the rows of its `shard`.
    """

    def __init__(
        self,
        name: str,
        width: int,
        group_size: int,
        eps: float,
        *,
        gate_first: bool = False,
        activation: ops.Activation = "silu",
    ) -> None:
        super().__init__()
        self.name = name
        self.width = width
        self.group_size = group_size
        self.eps = eps
        self.gate_first = gate_first
        self.activation = activation
        self.shard = WHOLE

    @property
    def weight_count(self) -> int:
        return self.shard.shape(self.width, 1)[0]

    def load(self, loader: Loader) -> None:
        held = self.shard.of_vector(loader.vector(f"{self.name}.weight", self.width))
        self.weight = held.view(-1, self.group_size).squeeze(0)

    def forward(self, x: Tensor, gate: Tensor, into: ops.InputFormat | None = None) -> ops.Rows:
        x, gate = (each.unflatten(1, (-1, self.group_size)) for each in (x, gate))
        return ops.gate_rows(x, gate, self.activation, self.weight, self.eps, self.gate_first, into)
