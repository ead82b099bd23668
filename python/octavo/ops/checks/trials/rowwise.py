"""The trials of norms, gates, residual streams and quantising."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import Trial
from octavo.ops.checks.trials.inputs import EIGHT_BITS, TF32, WIDTH, Inputs, named


def layer_norm(make: Inputs) -> Trial:
    x, weight, bias = make.floats(3, 72), make.floats(72), make.floats(72)
    return named("norm", x, weight, bias, eps=1e-5, center=True, residual=make.floats(3, 72))


def rms_norm(make: Inputs) -> Trial:
    """Wide enough that several warps share a row."""
    return named("norm", make.floats(2, 2048), make.floats(2048), eps=1e-5)


def quantize(name: str, into: ops.InputFormat, make: Inputs) -> Trial:
    """A trial of quantising, fused with `norm` or with `activate`."""
    norm = name == "norm"
    op: Any = ops.norm_and_quantize if norm else ops.quantize

    def restored(*args: Any, **kwargs: Any) -> Tensor:
        return _restored(op(*args, into=into, **kwargs))

    options = {"weight": make.floats(WIDTH), "eps": 1e-5} if norm else {"activation": "gelu"}
    return Trial(restored, getattr(reference, name), (make.rows(3),), options, EIGHT_BITS)


def _restored(rows: ops.Rows) -> Tensor:
    if isinstance(rows, Tensor):
        return rows
    block = rows.shape[1] // rows.scales.shape[1]
    return rows.values.float() * rows.scales.repeat_interleave(block, 1)


def sandwich_norm(into: ops.InputFormat | None, make: Inputs) -> Trial:
    def ours(residual: Tensor, branch: Tensor, *weights: Tensor) -> Tensor:
        inner, outer = (ops.NormWeights(weight, None, 1e-5) for weight in weights)
        return _restored(ops.sandwich_norm(residual, branch.clone(), inner, outer, into=into))

    def theirs(residual: Tensor, branch: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
        branch = reference.norm(branch, inner, eps=1e-5)
        return reference.norm(branch, outer, eps=1e-5, residual=residual)

    arguments = make.rows(3, 1024), make.rows(3, 1024), *(make.parameters(1024) for _ in "io")
    return Trial(ours, theirs, arguments, tolerance=EIGHT_BITS if into else 0)


def add_normed(make: Inputs) -> Trial:
    return Trial(
        lambda total, x, weight: ops.add_normed(total, x.clone(), ops.NormWeights(weight, None, 0)),
        lambda total, x, weight: reference.copy(
            total, reference.norm(x, weight, eps=0), accumulate=True
        ),
        (make.rows(3), make.rows(3), make.parameters(WIDTH)),
    )


def gate_and_quantize(size: int, into: ops.InputFormat, make: Inputs) -> Trial:
    """A trial of a gated norm over groups of this size, or for zero, of a gate alone."""
    x, gate = (make.rows(3, 1024).unflatten(1, (-1, size or 1024)) for _ in "xg")

    def ours(x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
        return _restored(ops.gate_rows(x, gate, "silu", weight, 1e-5, into=into))

    def theirs(x: Tensor, gate: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return reference.apply_gate(x, gate, "silu").flatten(1)
        return reference.gated_norm(x, gate, weight, eps=1e-5).flatten(1)

    arguments = x, gate, make.parameters(size) if size else None
    return Trial(ours, theirs, arguments, tolerance=EIGHT_BITS)


def gated_streams(op: str, make: Inputs) -> Trial:
    """A trial of one of the ops of gated residual streams."""
    streams, other = (make.rows(2, 3 * 72).unflatten(1, (3, 72)) for _ in range(2))
    branch, gates, weights = make.rows(2, 72), make.rows(2, 3), make.parameters(2, 3, 72)
    if op == "norm_streams":
        return named(op, streams, weights[0], branch, gates, eps=1e-5)
    if op == "inject_value":
        return named(op, streams, other, branch, *weights, eps=1e-5)
    return named(op, streams, other) if op == "gated_sum" else named(op, streams, branch, gates)


def norm_by_squares(make: Inputs) -> Trial:
    squares, weight = make.parameters(3, 2).exp(), make.parameters(72)
    return named("norm_by_squares", make.rows(3, 72), squares, weight, 48, eps=1e-5, ranks=2)


def hyper_connection(op: str, make: Inputs) -> Trial:
    """More tokens than a GPU's block has, and more columns than a chunk."""
    tokens, width, logits = 17, 136, 24 if op == "read_streams" else 4
    streams = make.rows(tokens, 4 * width).unflatten(1, (4, -1))
    written = make.rows(tokens, width), make.parameters(tokens, 5, 4)
    if op == "write_streams":
        return named(op, streams, *written)
    weights = make.parameters(logits, 4, width) / 32, *make.parameters(2, logits)
    if op == "collapse_streams":
        return named(op, streams, *weights, eps=1e-5, gate_eps=1e-6)
    options = {"eps": 1e-5, "gate_eps": 1e-6, "iterations": 20}
    trial = named(op, streams, *weights, make.parameters(width), *written, **options)
    # A stream may round either way, and the gates follow it.
    return replace(trial, tolerance=0 if streams.itemsize == 4 else TF32)


def gated_norm(size: int, gate_first: bool, make: Inputs) -> Trial:
    x, gate = (make.rows(2, 3 * size).unflatten(1, (3, size)) for _ in range(2))
    return named("gated_norm", x, gate, make.parameters(3, size), eps=1e-5, gate_first=gate_first)
