"""Manifold-constrained hyper-connections (mHC): how a branch reads and writes several streams."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.layers.norm import Norm
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError


@dataclass(frozen=True)
class HyperSpec:
    """The settings of a model's hyper-connections."""

    streams: int
    iterations: int
    """How many times Sinkhorn's balancing is applied to the mix of the streams."""
    eps: float
    """A constant that keeps gates, and the sums that Sinkhorn divides by, away from zero."""
    norm_eps: float


class HyperWrite(NamedTuple):
    """A branch's output, and the gates with which it is yet to be written to the streams."""

    branch: Tensor
    gates: Tensor

    def write_to(self, streams: Tensor) -> None:
        ops.write_streams(_apart(streams, self.branch.shape[1]), *self)


class StreamGates(Layer):
    """A projection of the streams to the logits of gates, in `runs` that each have a scale.

    Its tensors are `prefix` and `fn`, `base` or `scale`. Every rank holds them whole, in float32.
    """

    def __init__(self, prefix: str, width: int, spec: HyperSpec, runs: tuple[int, ...]) -> None:
        super().__init__()
        if not 1 <= spec.streams <= ops.MAX_STREAMS or width % ops.STREAM_UNIT:
            raise LoadError(
                f"hc_mult={spec.streams} with a hidden size of {width} is not implemented. Octavo "
                f"supports: 1 to {ops.MAX_STREAMS} streams, of a multiple of {ops.STREAM_UNIT}."
            )
        if spec.iterations < 1:
            raise LoadError("hc_sinkhorn_iters must be 1 or more; mend config.json")
        self.name = prefix.rpartition(".")[0]
        self.prefix = prefix
        self.width = width
        self.spec = spec
        self.runs = runs

    @property
    def weight_count(self) -> int:
        return sum(self.runs) * (self.spec.streams * self.width + 1) + len(self.runs)

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        return self.weight_count * torch.float32.itemsize

    def load(self, loader: Loader) -> None:
        self.weights: tuple[Tensor, ...] = ()
        if logits := sum(self.runs):
            projection = loader.vector(f"{self.prefix}fn", logits, self.spec.streams * self.width)
            scales = loader.vector(f"{self.prefix}scale", len(self.runs))
            self.weights = (
                _apart(projection, self.width),
                scales.repeat_interleave(torch.tensor(self.runs, device=loader.device)),
                loader.vector(f"{self.prefix}base", logits),
            )


class HyperConnection(StreamGates):
    """What comes before a branch: the last branch's write, then this one's read and its norm."""

    def __init__(self, name: str, width: int, spec: HyperSpec) -> None:
        n = spec.streams
        super().__init__(f"{name}.", width, spec, (n, n, n * n))

    def forward(
        self, streams: Tensor, pending: HyperWrite | None, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """The branch's input, after `norm`, and the gates of its `HyperWrite`."""
        spec, (projection, scales, bias) = self.spec, self.weights
        return ops.read_streams(
            _apart(streams, self.width),
            projection,
            scales,
            bias,
            norm.weight,
            *pending or (None, None),
            eps=spec.norm_eps,
            gate_eps=spec.eps,
            iterations=spec.iterations,
        )


class HyperHead(StreamGates):
    """What makes one stream of them all: a gated sum, or with no `prefix` their mean."""

    def __init__(self, prefix: str, width: int, spec: HyperSpec) -> None:
        super().__init__(prefix, width, spec, (spec.streams,) if prefix else ())

    def forward(self, streams: Tensor) -> Tensor:
        return ops.collapse_streams(
            _apart(streams, self.width),
            *self.weights,
            eps=self.spec.norm_eps,
            gate_eps=self.spec.eps,
        )


def _apart(rows: Tensor, width: int) -> Tensor:
    return rows.unflatten(1, (-1, width))
