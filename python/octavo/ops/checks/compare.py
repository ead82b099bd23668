"""Runs a trial on its device, and compares it with its reference on the CPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo.ops.attention import KVCache

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The error allowed, as a fraction of the largest expected magnitude."""


@dataclass(frozen=True)
class Trial:
    """A call that an op and its reference must both answer alike."""

    op: Callable[..., Any]
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 0
    """The error allowed for the op's own rounding, where that is more than `TOLERANCE`."""


def fault(prepare: Callable[[], Trial], dtype: torch.dtype) -> str | None:
    """What is wrong with a trial, if anything: how it disagrees, or the error that it raises."""
    try:
        return disagreement(prepare(), TOLERANCE[dtype])
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return "raises: " + (str(error).partition("\n")[0] or repr(error))


def disagreement(trial: Trial, tolerance: float) -> str | None:
    """How the op's result, or any argument afterwards, differs from the reference's."""
    args, kwargs = _copied(trial.args), _copied(trial.kwargs)
    ours = trial.op(*trial.args, **trial.kwargs), trial.args, trial.kwargs
    theirs = trial.reference(*args, **kwargs), args, kwargs
    for actual, expected in zip(tensors_of(ours), tensors_of(theirs), strict=True):
        if actual.shape != expected.shape:
            return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        if not expected.numel():
            continue
        error = (actual.cpu().double() - expected.double()).abs().nan_to_num(math.inf).max()
        limit = _allowed(expected.dtype, tolerance, trial) * expected.double().abs().max()
        if error > limit:
            return f"is off by {error:.3g}, where {limit:.3g} is allowed"
    return None


def _allowed(dtype: torch.dtype, tolerance: float, trial: Trial) -> float:
    if not dtype.is_floating_point:
        return 0
    if dtype not in TOLERANCE:  # FP8, where a value between two codes may round to either.
        return torch.finfo(dtype).eps if tolerance else 0
    return max(min(tolerance, TOLERANCE[dtype]), trial.tolerance)


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, KVCache):
        return replace(value, **_copied(vars(value)))
    if isinstance(value, dict):
        return {name: _copied(item) for name, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, tuple | list) else value


def tensors_of(value: Any) -> Iterator[Tensor]:
    """Every tensor in a nest of containers and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from tensors_of(list(value.values()))
    elif is_dataclass(value):
        yield from tensors_of([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_of(item)
