"""Checking the kernels of the CPU's level, and taking a lower one if they are wrong."""

import logging
from functools import partial

import torch

from octavo import ops
from octavo.core.system.disk_cache import CacheEntry
from octavo.ops.checks.compare import fault
from octavo.ops.checks.trials import CPU_TRIALS, TRIALS, Inputs
from octavo.ops.runtime.native import build_identity

_VERSION = 2  # Raise it when the trials change.
_SHARED = (
    *("attention decode", "attention prefill", "linear int8 x130", "linear w4 x130"),
    *("linear Q4_K x1", "linear Q8_0 x17", "linear MXFP4 x17"),
)

_logger = logging.getLogger("octavo")


def check_cpu_level() -> None:
    """Try what differs most between levels: matrix products and attention.

    Only a pass is kept on disk, so a wrong level is found and named again at every start.
    """
    level = ops.cpu_level()
    record = CacheEntry("level-checks", _VERSION, (level, build_identity()), bool)
    if level == "portable" or record.read():
        return None
    for name, prepare in (CPU_TRIALS | {name: TRIALS[name] for name in _SHARED}).items():
        inputs = Inputs(torch.device("cpu"), torch.bfloat16)
        if found := fault(partial(prepare, inputs), inputs.dtype):
            lower = ops.cpu_levels()[ops.cpu_levels().index(level) - 1]
            wrong = f"The kernel {name} is wrong at the CPU level {level}: it {found}."
            _logger.warning("%s Using %s instead. Please report this.", wrong, lower)
            ops.set_cpu_level(lower)
            return check_cpu_level()
    return record.write(True)
