"""A kernel call at a real size, and the check of its values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from octavo import ops
from octavo.ops.checks.compare import tensors_of
from octavo.ops.runtime.invariance import batch_invariant
from tools.gpu.bench import Bench

FP8 = torch.float8_e4m3fn
REPLAYS = 200

Goal = tuple[float, Literal["ceiling", "torch", "TFLOP/s"]]
"""On an H100: a share of the ceiling's speed or of torch's, or a rate."""


@dataclass(frozen=True)
class Workload:
    """A call with its inputs, the right answer, and the least that it must move and compute."""

    run: Callable[[], Any]
    expected: Callable[[], list[Tensor]]
    """The first rows of each result, or all of them."""
    bytes: float
    operations: float = 0
    torch: Callable[[], object] | None = None
    goal: Goal | None = None
    peak: int = 1
    """The GPU's rate for these operations, over its rate in bfloat16."""
    copies: int = 1
    """How many times one call does the work that the table names."""
    tolerance: float = 2**-6
    """Of a row's error against its length: two units in bfloat16's last place."""


def fault(workload: Workload, bench: Bench) -> str | None:
    """What is wrong with a workload's values, or with their bits when its graph is replayed."""
    replay = bench.graph(workload.run)
    first = replay()
    for found, right in zip(_values(first), workload.expected(), strict=True):
        found, right = (x.reshape(-1, x.shape[-1]).double() for x in (found[: len(right)], right))
        error = ((found - right).norm(dim=1) / right.norm(dim=1).clamp(min=1e-30)).max()
        if not error <= workload.tolerance:
            return f"a row is off by {error:.2g} of its length"
    bits = [tensor.float().clone() for tensor in tensors_of(first)]
    for count in range(bench.size(REPLAYS, 1)):
        for tensor in tensors_of(first):  # So that a graph which lacks a kernel cannot pass.
            tensor.zero_()
        if not all(map(torch.equal, (x.float() for x in tensors_of(replay())), bits)):
            return f"replay {count + 1} gave other bits"
    return None


def invariant(prepare: Callable[[Bench], Workload], bench: Bench) -> Workload:
    """A workload under `batch_invariant`."""
    workload = prepare(bench)
    return replace(workload, run=batch_invariant()(workload.run), goal=None)


def _values(result: Any) -> list[Tensor]:
    if isinstance(result, ops.QuantizedRows):
        return [result.values.float() * result.scales]
    return result if isinstance(result, list) else [result]
