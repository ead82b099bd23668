"""The references of the ops that treat each row by itself."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.gemm.packed import PackedLinear
from octavo.ops.rowwise import Activation

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def embed(
    out: Tensor,
    table: Tensor | PackedLinear,
    ids: Tensor,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    """A packed table must be a GPU's, whose matrix is not rearranged."""
    rows = (table if isinstance(table, Tensor) else table.tensors()[0])[ids]
    out.copy_(scale * rows.double() + (out if accumulate else 0))


def copy(out: Tensor, x: Tensor, *, accumulate: bool = False) -> None:
    out.copy_(x.double() + (out if accumulate else 0))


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
    if residual is not None:
        x = residual.copy_(residual + branch_scale * x.double())
    y = x.double()
    if center:
        y = y - y.mean(-1, keepdim=True)
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def mean_squares(x: Tensor, split: int) -> Tensor:
    parts = x.double().square().tensor_split([split], dim=1)
    return torch.stack([part.mean(1) for part in parts], 1).float()


def norm_by_squares(
    x: Tensor, squares: Tensor, weight: Tensor, split: int, *, eps: float, ranks: int = 1
) -> None:
    part = (torch.arange(x.shape[1], device=x.device) >= split).long()
    x.copy_(x * (squares.double()[:, part] / ranks + eps).rsqrt() * weight)


def activate(x: Tensor, activation: Activation, *, gated: bool = False) -> Tensor:
    gate, up = x.double().chunk(2, -1) if gated else (x.double(), 1)
    return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)


def clamped_swiglu(x: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    gate, up = x.double().clamp(max=limit).chunk(2, -1)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(min=-limit) + beta)).to(x.dtype)


def apply_gate(x: Tensor, gate: Tensor, activation: Activation = "sigmoid") -> Tensor:
    return (x * activate(gate.double(), activation)).to(x.dtype)


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float,
    gate_first: bool = False,
    activation: Activation = "silu",
) -> Tensor:
    if gate_first:
        return norm(apply_gate(x.double(), gate, activation), weight, eps=eps).to(x.dtype)
    return apply_gate(norm(x.double(), weight, eps=eps), gate, activation).to(x.dtype)
