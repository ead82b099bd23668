"""Whether a device's kernels agree with their references."""

from collections.abc import Iterator
from functools import partial

import torch

from octavo import ops
from octavo.cli.doctor.findings import Fact, Finding, Problem
from octavo.ops.checks.compare import TOLERANCE, fault
from octavo.ops.checks.hopper import HOPPER_TRIALS
from octavo.ops.checks.trials import CPU_TRIALS, GPU_TRIALS, TRIALS, Inputs
from octavo.ops.runtime.devices import gpu_capability


def check(device: torch.device) -> Iterator[Finding]:
    own = GPU_TRIALS | HOPPER_TRIALS if ops.is_gpu(device) else CPU_TRIALS
    dtypes, trials = list(TOLERANCE), TRIALS | own
    if ops.is_gpu(device) and 0 < gpu_capability(device) < 80:
        dtypes.remove(torch.bfloat16)
    outcomes = {}
    for dtype in dtypes:
        for name, prepare in trials.items():
            label = f"{name} in {str(dtype).removeprefix('torch.')}"
            outcomes[label] = fault(partial(prepare, Inputs(device, dtype)), dtype)
    wrong = [f"\n    {label}: {found}" for label, found in outcomes.items() if found]
    agree = f"{len(outcomes) - len(wrong)} of {len(outcomes)} trials agree with their references"
    yield Fact(f"kernels {device}", agree)
    if wrong:
        yield Problem(f"Kernels are wrong on {device}:{''.join(wrong)}", _cure(device))


def _cure(device: torch.device) -> str:
    if ops.is_gpu(device):
        meanwhile = "pass device='cpu'"
    elif lower := ops.cpu_levels().index(ops.cpu_level()):
        meanwhile = f"try OCTAVO_CPU_LEVEL={ops.cpu_levels()[lower - 1]}"
    else:
        meanwhile = "try a wheel, or a build by another compiler"
    return f"Report this output as a bug. Meanwhile, {meanwhile}."
