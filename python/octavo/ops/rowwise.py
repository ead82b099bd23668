"""Ops on `[tokens, width]` tensors that treat each row by itself."""

from typing import Any, Literal

import torch
from torch import Tensor

from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "tanh"]
_ACTIVATIONS = dict(_C.Activation.__members__)  # torch 2.10 cannot compile a look-up in the enum.


def native_activation(activation: Activation) -> Any:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; use one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[activation]


def new_rows(like: Tensor, *shape: int) -> Tensor:
    """An uninitialised output with a row for each row of `like`."""
    return torch.empty(*like.shape[:1], *shape, dtype=like.dtype, device=like.device)


@replaceable
def copy(out: Tensor, x: Tensor, *, accumulate: bool = False) -> None:
    """Write `x` to `out`, or add it. Both are `[tokens, width]` or `[tokens, parts, width]`."""
    out, x = (each.unsqueeze(1) if each.dim() == 2 else each for each in (out, x))
    _C.copy(out, x, accumulate)


@replaceable
def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float,
    center: bool = False,
    residual: Tensor | None = None,
    branch_scale: float = 1.0,
) -> Tensor:
    """RMSNorm, or LayerNorm if `center`. `weight` and `bias` are float32 or of `x`'s dtype.

    With a `residual`, add `branch_scale * x` to it in place and normalise the sum.
    """
    out = new_rows(x, *x.shape[1:])
    _C.norm(out, x, residual, weight, bias, eps, center, branch_scale)
    return out


@replaceable
def activate(x: Tensor, activation: Activation, *, gated: bool = False) -> Tensor:
    """`activation(x)`, or if `gated`, the activation of a row's first half times its second."""
    out = new_rows(x, x.shape[-1] // (2 if gated else 1))
    _C.activate(out, x, native_activation(activation), gated)
    return out


def activated(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """`activate`, or `x` itself where that would only copy it."""
    return x if activation == "identity" and not gated else activate(x, activation, gated=gated)
