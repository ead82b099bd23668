"""The speed table's workloads: on a GPU at their real sizes, and on the emulator at toy ones."""

from dataclasses import replace

import pytest
import torch

from tests.ops.harness import EMULATED
from tools.gpu.bench import Bench
from tools.gpu.workloads import WORKLOADS, fault

pytestmark = pytest.mark.gpu

ALL = {name: prepare for group in WORKLOADS.values() for name, prepare in group.items()}


@pytest.fixture
def bench():
    with Bench(rehearsal=EMULATED).selected() as selected:
        yield selected
    torch.cuda.empty_cache()  # Other test files share the GPU.


@pytest.mark.parametrize("name", ALL)
def test_values_and_replays(bench, name):
    if (workload := ALL[name](bench)) is None:
        pytest.skip("this GPU has no such kernel")
    assert fault(workload, bench) is None


def test_a_wrong_row_and_unsteady_bits_are_noticed(bench):
    right = ALL["RMSNorm"](bench)
    factors = torch.ones(len(right.run()), 1, device=bench.device)
    factors[-1] = 1.03
    assert "off by 0.03" in fault(replace(right, run=lambda: right.run() * factors), bench)
    unsteady = replace(right, run=lambda: right.run() + torch.rand(4096, device=bench.device) / 1e4)
    assert "other bits" in fault(unsteady, bench)
