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
    harness.require(backend, request.param)
    return request.param
