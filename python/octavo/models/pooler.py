"""Turning each sequence's hidden states into one vector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.linear import Linear
from octavo.models.config.pooling import DenseSpec, Pooling, PoolingMode
from octavo.weights.loader import Loader
from octavo.weights.shard_spec import ShardSpec


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device)
    return (states * weights[:, None]).sum(0) / weights.sum()


_MODES: dict[PoolingMode, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}


class TokenLogits(Linear):
    """A few rows of a language-model head, which give those tokens' logits."""

    def __init__(self, spec: DenseSpec, inputs: int) -> None:
        super().__init__(inputs, {spec.name: len(spec.rows)}, role="exact")
        self._spec = spec

    def _matrix(self, loader: Loader, name: str, shard: ShardSpec) -> ops.Weight:
        return loader.rows(name, self._spec.rows, self._spec.outputs, self.in_features)


class Dense(nn.Module):
    """One layer of a pooler's head. Heads are small, so they are never quantised at load."""

    def __init__(self, spec: DenseSpec, inputs: int) -> None:
        super().__init__()
        self.linear = Linear(
            inputs,
            {spec.name: spec.outputs},
            bias=spec.bias,
            activation=spec.activation,
            role="exact",
        )
        self.residual: nn.Module | None = None
        if spec.residual and inputs == spec.outputs:
            self.residual = nn.Identity()
        elif spec.residual:
            self.residual = Linear(inputs, {spec.residual: spec.outputs}, role="exact")

    def forward(self, x: Tensor) -> Tensor:
        out = self.linear(x)
        return out if self.residual is None else out + self.residual(x)


def _layer(spec: DenseSpec, inputs: int) -> nn.Module:
    return TokenLogits(spec, inputs) if spec.rows else Dense(spec, inputs)


class Pooler(nn.Module):
    """Pools each sequence's hidden states, and passes the result through a head if there is one.

    A pooler runs after the step's graph, and is whole on each rank of the last pipeline stage.
    """

    def __init__(self, pooling: Pooling, hidden_size: int) -> None:
        super().__init__()
        self._modes = [_MODES[mode] for mode in pooling.modes]
        *inputs, self.size = hidden_size * len(self._modes), *(d.width for d in pooling.head)
        self.head = nn.Sequential(*map(_layer, pooling.head, inputs)) if pooling.head else None

    def forward(self, sequences: Sequence[Tensor]) -> Tensor:
        """Float32 `[sequences, size]`, from each sequence's `[tokens, hidden_size]`."""
        pooled = torch.stack([self._pool(states.float()) for states in sequences])
        return pooled if self.head is None else self.head(pooled.to(sequences[0].dtype)).float()

    def _pool(self, states: Tensor) -> Tensor:
        return torch.cat([mode(states) for mode in self._modes])
