"""Pairs of row-wise ops that a GPU runs as one launch. Elsewhere each runs as its two halves."""

from typing import Any, NamedTuple

from torch import Tensor

from octavo.ops import rowwise
from octavo.ops.quant.inputs import InputFormat, QuantizedRows, Rows, norm_and_quantize, quantize
from octavo.ops.rowwise import Activation, native_activation, new_rows
from octavo.ops.runtime import fallbacks
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.native import _C

_NOT_QUANTIZED = None, None, 0.0, 0


class NormWeights(NamedTuple):
    """One norm of a pair, as `ops.norm` takes it."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    center: bool = False

    def __call__(
        self, x: Tensor, residual: Tensor | None = None, branch_scale: float = 1.0
    ) -> Tensor:
        return rowwise.norm(x, self.weight, self.bias, **self._options(residual, branch_scale))

    def rows(
        self, x: Tensor, residual: Tensor | None, branch_scale: float, into: InputFormat | None
    ) -> Rows:
        """The norm as the next layer's rows, which are quantised if it has a format."""
        if not into:
            return self(x, residual, branch_scale)
        options = self._options(residual, branch_scale)
        return norm_and_quantize(x, self.weight, self.bias, into=into, **options)

    def _options(self, residual: Tensor | None, branch_scale: float) -> dict[str, Any]:
        own = {"eps": self.eps, "center": self.center}
        return own | {"residual": residual, "branch_scale": branch_scale}


def add_normed(residual: Tensor, branch: Tensor, norm: NormWeights) -> None:
    """Add the norm of `branch` to `residual`. It may overwrite `branch`."""
    if _fuses("sandwich_norm", branch):
        unused = None, None, 0.0, False, 1.0
        return _C.sandwich_norm(None, *_NOT_QUANTIZED, branch, residual, *norm, *unused)
    return rowwise.copy(residual, norm(branch), accumulate=True)


def sandwich_norm(
    residual: Tensor,
    branch: Tensor,
    inner: NormWeights,
    outer: NormWeights,
    branch_scale: float = 1.0,
    into: InputFormat | None = None,
) -> Rows:
    """`add_normed` with the `inner` norm, and then the `outer` norm of the sum."""
    if not _fuses("sandwich_norm", branch):
        return outer.rows(inner(branch), residual, branch_scale, into)
    norms = branch, residual, *inner, *outer, branch_scale
    if into:
        rows = QuantizedRows.empty(branch, branch.shape[1], into)
        _C.sandwich_norm(None, *rows.arguments, *norms)
        return rows
    out = new_rows(branch, branch.shape[1])
    _C.sandwich_norm(out, *_NOT_QUANTIZED, *norms)
    return out


def gate_rows(
    x: Tensor,
    gate: Tensor,
    activation: Activation = "sigmoid",
    weight: Tensor | None = None,
    eps: float = 0.0,
    gate_first: bool = False,
    into: InputFormat | None = None,
) -> Rows:
    """`apply_gate`, or with a `weight`, `gated_norm`, as the next layer's rows in its format.

    `x` and `gate` are `[tokens, groups, size]`.
    """
    if into and _fuses("gate_and_quantize", x, gate):
        rows = QuantizedRows.empty(x, x.shape[1] * x.shape[2], into)
        weights = None if weight is None else weight.expand(x.shape[1:])
        gating = x, gate, weights, native_activation(activation), eps, gate_first
        _C.gate_and_quantize(*rows.arguments, new_rows(x, *x.shape[1:]), *gating)
        return rows
    if weight is None:
        out = rowwise.apply_gate(x, gate, activation)
    else:
        out = rowwise.gated_norm(
            x, gate, weight, eps=eps, gate_first=gate_first, activation=activation
        )
    return quantize(out.flatten(1), into) if into else out.flatten(1)


def _fuses(kernel: str, *tensors: Tensor) -> bool:
    """Whether the kernel is at hand, and can move these tensors in packs of eight."""
    if not is_gpu(tensors[0].device) or fallbacks.is_withdrawn(kernel):
        return False
    return all(n % 8 == 0 for x in tensors for n in (x.shape[-1], *x.stride()[:-1]))
