"""The norms of a model whose several residual streams are read and written through gates."""

from typing import NamedTuple

from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.norm import NormSpec
from octavo.weights.loader import Loader


class GatedWrite(NamedTuple):
    """A branch's output, and the logits of how much of it each stream is to get."""

    branch: Tensor
    gates: Tensor

    def write_to(self, streams: Tensor) -> None:
        ops.add_to_streams(streams.unflatten(1, (-1, self.branch.shape[1])), *self)


class StreamNorm(Layer):
    """An RMSNorm of each of `count` streams, with its own weight, and a `factor` on them all."""

    def __init__(self, name: str, count: int, width: int, spec: NormSpec, factor: float) -> None:
        super().__init__()
        self.name = name
        self.shape = count, width
        self.spec = spec
        self.factor = factor

    @property
    def weight_count(self) -> int:
        return self.shape[0] * self.shape[1]

    def load(self, loader: Loader) -> None:
        self.weight = _stream_weight(loader, self.name, self.shape, self.spec) * self.factor

    def forward(self, streams: Tensor, pending: GatedWrite | None) -> Tensor:
        """Make the pending write, in place, and give `[tokens, count, width]`."""
        streams = streams.unflatten(1, self.shape)
        return ops.norm_streams(streams, self.weight, *(pending or ()), eps=self.spec.eps)


class ValueInjection(Layer):
    """`ops.inject_value`, with the weights of the norms of the streams, the keys and the result."""

    def __init__(self, norms: tuple[str, str, str], count: int, width: int, spec: NormSpec) -> None:
        super().__init__()
        self.norms = norms
        self.shape = count, width
        self.spec = spec

    @property
    def names(self) -> list[str]:
        return list(self.norms)

    @property
    def weight_count(self) -> int:
        return len(self.norms) * self.shape[0] * self.shape[1]

    def load(self, loader: Loader) -> None:
        query, key, out = (_stream_weight(loader, n, self.shape, self.spec) for n in self.norms)
        self.weights = query * key, out

    def forward(self, streams: Tensor, keys: Tensor, value: Tensor) -> Tensor:
        streams, keys = (each.unflatten(1, self.shape) for each in (streams, keys))
        return ops.inject_value(streams, keys, value, *self.weights, eps=self.spec.eps).flatten(1)


def _stream_weight(loader: Loader, name: str, shape: tuple[int, int], spec: NormSpec) -> Tensor:
    return loader.vector(f"{name}.weight", shape[0] * shape[1]).view(shape) + spec.weight_offset
