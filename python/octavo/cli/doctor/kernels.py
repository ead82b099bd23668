"""Runs each trial on a device, and compares it with its reference on the CPU."""

import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.cli.doctor.findings import Fact, Finding, Problem
from octavo.cli.doctor.trials import TRIALS, Inputs, Trial
from octavo.ops.devices import gpu_capability

# Of the largest expected magnitude.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check(device: torch.device) -> Iterator[Finding]:
    dtypes = list(_TOLERANCE)
    if ops.is_gpu(device) and 0 < gpu_capability(device) < 80:
        dtypes.remove(torch.bfloat16)
    outcomes = {}
    for dtype in dtypes:
        for name, prepare in TRIALS.items():
            label = f"{name} in {str(dtype).removeprefix('torch.')}"
            try:
                if trial := prepare(Inputs(device, dtype)):
                    outcomes[label] = disagreement(trial, _TOLERANCE[dtype])
            except (RuntimeError, ValueError) as error:
                outcomes[label] = str(error).partition("\n")[0] or repr(error)
    wrong = [f"\n    {label}: {fault}" for label, fault in outcomes.items() if fault]
    agree = f"{len(outcomes) - len(wrong)} of {len(outcomes)} trials agree with their references"
    yield Fact(f"kernels {device}", agree)
    if wrong:
        yield Problem(f"Kernels are wrong on {device}:{''.join(wrong)}", _cure(device))


def disagreement(trial: Trial, tolerance: float) -> str | None:
    """How the op's result, or any argument afterwards, differs from the reference's."""
    args, kwargs = _copied(trial.args), _copied(trial.kwargs)
    ours = trial.op(*trial.args, **trial.kwargs), trial.args, trial.kwargs
    theirs = trial.reference(*args, **kwargs), args, kwargs
    allowed = max(tolerance, trial.tolerance)
    for actual, expected in zip(_tensors(ours), _tensors(theirs), strict=True):
        if actual.shape != expected.shape:
            return f"has shape {list(actual.shape)}, not {list(expected.shape)}"
        if not expected.numel():
            continue
        error = (actual.cpu().double() - expected.double()).abs().nan_to_num(math.inf).max()
        limit = allowed * expected.double().abs().max() if expected.is_floating_point() else 0
        if error > limit:
            return f"is off by {error:.3g}, where {limit:.3g} is allowed"
    return None


def _cure(device: torch.device) -> str:
    if ops.is_gpu(device):
        meanwhile = "pass device='cpu'"
    elif lower := ops.cpu_levels().index(ops.cpu_level()):
        meanwhile = f"try OCTAVO_CPU_LEVEL={ops.cpu_levels()[lower - 1]}"
    else:
        meanwhile = "try a wheel, or a build by another compiler"
    return f"Report this output as a bug. Meanwhile, {meanwhile}."


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True)
    if isinstance(value, ops.KVCache):
        return replace(value, **_copied(vars(value)))
    if isinstance(value, dict):
        return {name: _copied(item) for name, item in value.items()}
    return [_copied(item) for item in value] if isinstance(value, tuple | list) else value


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict):
        yield from _tensors(list(value.values()))
    elif is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)
