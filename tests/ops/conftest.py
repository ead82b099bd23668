from pathlib import Path

import pytest

from tests.ops import harness


@pytest.fixture(params=harness.BACKENDS, ids=str)
def backend(request):
    with request.param.selected() as selected:
        yield selected


@pytest.fixture(params=harness.CPU_BACKENDS, ids=str)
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


def pytest_collection_modifyitems(items):
    """Leave out the types that a backend does not run, which are many and no news."""

    def runs(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return not {"backend", "dtype"} <= params.keys() or params["backend"].supports(
            params["dtype"]
        )

    items[:] = [
        item for item in items if Path(__file__).parent not in item.path.parents or runs(item)
    ]
