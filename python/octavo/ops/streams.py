"""The ops of manifold-constrained hyper-connections (mHC), for several residual streams.

`streams` is `[tokens, n, width]`, with 1 to 4 streams whose width is a multiple of 8. A token's
gates come from its logits,

    scales * (projection.flatten(1) @ rms_norm(streams.flatten())) + bias

where `projection` is `[logits, n, width]`, and the norm has no weight. Parameters and gates are
float32, and so are the streams on a CPU. A token's results have the same bits in any batch.
"""

import torch
from torch import Tensor

from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

MAX_STREAMS: int = _C.MAX_STREAMS
STREAM_UNIT: int = _C.STREAM_UNIT
"""A stream's width is a multiple of this."""

_CHUNK: int = _C.STREAM_CHUNK


@replaceable
def write_streams(streams: Tensor, branch: Tensor, gates: Tensor) -> None:
    """Mix the streams in place, and add a branch's output, `[tokens, width]`, to each.

    `gates` is `[tokens, 1 + n, n]`. Stream `j` becomes `gates[0, j] * branch`, plus each stream `i`
    times `gates[1 + i, j]`.
    """
    _C.write_streams(streams, branch, gates, None, None)


@replaceable
def read_streams(
    streams: Tensor,
    projection: Tensor,
    scales: Tensor,
    bias: Tensor,
    norm_weight: Tensor,
    branch: Tensor | None = None,
    gates: Tensor | None = None,
    *,
    eps: float,
    gate_eps: float,
    iterations: int,
) -> tuple[Tensor, Tensor]:
    """A branch's input and the gates for its output, after writing the last `branch`, if given.

    The first `n` logits collapse the streams as `collapse_streams` does, and an RMSNorm follows.
    The gates start with twice the sigmoids of the next `n`. Their other rows are the softmax of `n`
    more each, plus `gate_eps`, after so many `iterations` of Sinkhorn's balancing.
    """
    n, width = streams.shape[1:]
    sums = _project(streams, projection, branch, gates)
    out, next_gates = new_rows(streams, width), new_rows(sums, 1 + n, n)
    options = eps, gate_eps, iterations
    _C.read_streams(out, next_gates, streams, sums, scales, bias, norm_weight, *options)
    return out, next_gates


@replaceable
def collapse_streams(
    streams: Tensor,
    projection: Tensor | None = None,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 0.0,
    gate_eps: float = 0.0,
) -> Tensor:
    """The sum of the streams, each times its logit's sigmoid plus `gate_eps`.

    Without a `projection`, it is their mean.
    """
    sums = None if projection is None else _project(streams, projection, None, None)
    out = new_rows(streams, streams.shape[-1])
    _C.read_streams(out, None, streams, sums, scales, bias, None, eps, gate_eps, 0)
    return out


def _project(
    streams: Tensor, projection: Tensor, branch: Tensor | None, gates: Tensor | None
) -> Tensor:
    shape = len(streams), -(-streams.shape[-1] // _CHUNK), len(projection) + 1
    sums = torch.empty(shape, dtype=torch.float32, device=streams.device)
    _C.write_streams(streams, branch, gates, projection, sums)
    return sums
