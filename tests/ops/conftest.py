from pathlib import Path

import pytest
import torch

from tests import levels
from tests.ops import harness

EMULATED_CPUS = [pytest.param(level, marks=pytest.mark.extended) for level in levels.LEVELS]


@pytest.fixture(params=harness.BACKENDS + EMULATED_CPUS, ids=str)
def backend(request):
    with request.param.selected() as selected:
        yield selected


@pytest.fixture(params=harness.CPU_BACKENDS + EMULATED_CPUS, ids=str)
def cpu(request):
    with request.param.selected() as selected:
        yield selected


@pytest.fixture(params=harness.GPU_BACKENDS, ids=str)
def gpu(request):
    with request.param.selected() as selected:
        yield selected


@pytest.fixture(params=harness.FLOATS, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request, backend):
    return request.param


@pytest.fixture
def activations(backend, dtype):
    """The type of a model's activations, which on a CPU are always float32."""
    return torch.float32 if isinstance(backend, harness.Cpu | levels.EmulatedCpu) else dtype


def pytest_collection_modifyitems(items):
    """Leave out the types and ops that a backend does not run, which are many and no news.

    These files are short, so they go last, where they even out the ends of parallel workers.
    """

    def is_here(item):
        return item.path.is_relative_to(Path(__file__).parent)

    def runs(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        level = params.get("backend") or params.get("cpu")
        if isinstance(level, levels.EmulatedCpu) and not level.has_kernels_for(item.nodeid):
            return False
        return not {"backend", "dtype"} <= params.keys() or params["backend"].supports(
            params["dtype"]
        )

    items[:] = sorted((item for item in items if not is_here(item) or runs(item)), key=is_here)
