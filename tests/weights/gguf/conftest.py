import os
import tarfile

import pytest

from tests.weights.gguf import originals


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A folder for each of `originals.NAMES`, as llama.cpp's converter once wrote them."""
    folder = tmp_path_factory.mktemp("converted")
    with tarfile.open(originals.ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    if "LLAMA_CPP" not in os.environ:
        pytest.skip("set LLAMA_CPP to the folder of llama.cpp's source")
    return os.environ["LLAMA_CPP"]
