"""The ops of several residual streams, which branches read and write through gates.

`streams` is `[tokens, count, width]`, and is changed in place. Weights are float32, and
`[count, width]`. A CPU takes float32 activations.
"""

from torch import Tensor

from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


@replaceable
def add_to_streams(streams: Tensor, branch: Tensor, gates: Tensor) -> None:
    """Add `branch`, `[tokens, width]`, times `2 * sigmoid(gates)`, which are `[tokens, count]`."""
    _C.norm_streams(None, streams, branch, gates, None, 0.0)


@replaceable
def norm_streams(
    streams: Tensor,
    weight: Tensor,
    branch: Tensor | None = None,
    gates: Tensor | None = None,
    *,
    eps: float,
) -> Tensor:
    """The RMSNorm of each stream, after `add_to_streams` if there is a branch."""
    out = new_rows(streams, *streams.shape[1:])
    _C.norm_streams(out, streams, branch, gates, weight, eps)
    return out


@replaceable
def gated_sum(x: Tensor, gates: Tensor) -> Tensor:
    """The sum over the streams of `x * sigmoid(gates)`, both `[tokens, count, width]`."""
    out = new_rows(x, x.shape[-1])
    _C.gated_sum(out, x, gates)
    return out


@replaceable
def inject_value(
    streams: Tensor,
    keys: Tensor,
    value: Tensor,
    match_weight: Tensor,
    weight: Tensor,
    *,
    eps: float,
) -> Tensor:
    """Add `value`, `[tokens, width]`, to each stream as far as that matches its key:

        match = sum(rms_norm(stream) * rms_norm(key) * match_weight) / sqrt(width)
        added = sigmoid(sign(match) * sqrt(max(abs(match), 1e-6))) * value

    Returns the RMSNorm of what each stream got, with `weight`.
    """
    out = new_rows(streams, *streams.shape[1:])
    _C.inject_value(out, streams, keys, value, match_weight, weight, eps)
    return out
