"""The ops of gated residual streams, in plain torch."""

import math

import torch.nn.functional as F
from torch import Tensor


def add_to_streams(streams: Tensor, branch: Tensor, gates: Tensor) -> None:
    streams.copy_(streams + 2 * gates.double().sigmoid()[..., None] * branch[:, None])


def norm_streams(
    streams: Tensor,
    weight: Tensor,
    branch: Tensor | None = None,
    gates: Tensor | None = None,
    *,
    eps: float,
) -> Tensor:
    if branch is not None and gates is not None:
        add_to_streams(streams, branch, gates)
    return (F.rms_norm(streams.double(), streams.shape[2:], eps=eps) * weight).to(streams.dtype)


def gated_sum(x: Tensor, gates: Tensor) -> Tensor:
    return (x * gates.double().sigmoid()).sum(1).to(x.dtype)


def inject_value(
    streams: Tensor,
    keys: Tensor,
    value: Tensor,
    match_weight: Tensor,
    weight: Tensor,
    *,
    eps: float,
) -> Tensor:
    query, key = (F.rms_norm(x.double(), x.shape[2:], eps=eps) for x in (streams, keys))
    match = (query * key * match_weight).sum(2, keepdim=True) / math.sqrt(streams.shape[2])
    added = (match.sign() * match.abs().clamp(min=1e-6).sqrt()).sigmoid() * value[:, None]
    streams.copy_(streams + added)
    return norm_streams(added, weight, eps=eps).to(streams.dtype)
