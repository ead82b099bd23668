"""Ops on `[tokens, width]` tensors that treat each row by itself."""

from typing import Any, Literal

import torch
from torch import Tensor

from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

Activation = Literal["identity", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "tanh"]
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
    _C.copy(_in_parts(out), _in_parts(x), accumulate)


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


@replaceable
def clamped_swiglu(x: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    """The activation that `ClampedSwiGLU` describes, of a row's halves. A CPU takes float32."""
    out = new_rows(x, x.shape[-1] // 2)
    _C.clamped_swiglu(out, x, limit, alpha, beta)
    return out


@replaceable
def apply_gate(x: Tensor, gate: Tensor, activation: Activation = "sigmoid") -> Tensor:
    """`x * activation(gate)`, both `[tokens, width]` or `[tokens, heads, size]`.

    A CPU takes float32.
    """
    out = new_rows(x, *x.shape[1:])
    _C.gate(*map(_in_parts, (out, x, gate)), None, native_activation(activation), 0.0, False)
    return out


@replaceable
def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float,
    gate_first: bool = False,
    activation: Activation = "silu",
) -> Tensor:
    """The RMSNorm of each group of `x`, times `activation(gate)`.

    Both are `[tokens, groups, size]`. If `gate_first`, as in Mamba-2, the product is what gets
    normalised. `weight` is float32, and `[size]` or `[groups, size]`. A CPU takes float32.
    """
    out = new_rows(x, *x.shape[1:])
    weights = weight.expand(*x.shape[1:2], -1) if weight.dim() == 1 else weight
    _C.gate(out, x, gate, weights, native_activation(activation), eps, gate_first)
    return out


def activated(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """`activate`, or `x` itself where that would only copy it."""
    return x if activation == "identity" and not gated else activate(x, activation, gated=gated)


def _in_parts(x: Tensor) -> Tensor:
    return x.unsqueeze(1) if x.dim() == 2 else x
