"""The ops of hyper-connections, in plain torch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def write_streams(streams: Tensor, branch: Tensor, gates: Tensor) -> None:
    streams.copy_(gates.double().mT @ torch.cat([branch[:, None], streams], 1).double())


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
    if branch is not None and gates is not None:
        write_streams(streams, branch, gates)
    n, width = streams.shape[1:]
    x = collapse_streams(streams, projection[:n], scales[:n], bias[:n], eps=eps, gate_eps=gate_eps)
    logits = _logits(streams, projection, scales, bias, eps).unflatten(1, (2 + n, n))
    mix = logits[:, 2:].softmax(2) + gate_eps
    for axis in [1] + [2, 1] * (iterations - 1):
        mix = mix / (mix.sum(axis, keepdim=True) + gate_eps)
    x = F.rms_norm(x.double(), [width], norm_weight.double(), eps).to(x.dtype)
    return x, torch.cat([2 * logits[:, 1:2].sigmoid(), mix], 1).float()


def collapse_streams(
    streams: Tensor,
    projection: Tensor | None = None,
    scales: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 0.0,
    gate_eps: float = 0.0,
) -> Tensor:
    if projection is None or scales is None or bias is None:
        return streams.double().mean(1).to(streams.dtype)
    weights = _logits(streams, projection, scales, bias, eps).sigmoid() + gate_eps
    return (weights[..., None] * streams).sum(1).to(streams.dtype)


def _logits(
    streams: Tensor, projection: Tensor, scales: Tensor, bias: Tensor, eps: float
) -> Tensor:
    row = streams.double().flatten(1)
    return (
        F.rms_norm(row, row.shape[1:], eps=eps) @ projection.double().flatten(1).T * scales + bias
    )
