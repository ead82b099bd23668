import gc
import itertools
from functools import partial

import hypothesis
import pytest
import torch

from octavo import LLM
from octavo.engine.engine import Engine
from octavo.ops.runtime import choices, fallbacks
from tests import emulator, tiny, tiny_media
from tests.executor.threads import ThreadExecutor
from tests.ops.harness import Gpu

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--one-case-each", action="store_true", help="of each test function")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """A case whose parameter is a GPU, real or emulated, has the `gpu` mark."""
    for item in items:
        params = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, Gpu | emulator.EmulatedGpu) for value in params):
            item.add_marker("gpu")
    yield
    if config.getoption("--one-case-each"):
        items[:] = {item.function: item for item in items}.values()


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTAVO_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def steps_take_equal_time():
    """So that what an engine drafts does not depend on how busy the machine is."""
    with pytest.MonkeyPatch.context() as patch:
        ticking = partial(Engine, clock=itertools.count().__next__)
        patch.setattr("octavo.frontend.client.launch.Engine", ticking)
        yield


@pytest.fixture(autouse=True)
def no_kernel_is_replaced():
    """Or a fallback would hide a wrong kernel from the tests of models."""
    yield
    replaced = fallbacks.in_use()
    fallbacks.restore()
    assert not replaced, "the first-start check found a wrong kernel"


@pytest.fixture(autouse=True)
def no_timing_is_remembered():
    yield
    choices.forget()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Closing an LLM collects garbage. A walk over all that is imported takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a small random Llama, with no tokenizer."""
    from transformers import LlamaConfig

    folder = tmp_path_factory.mktemp("llama")
    tiny.save_model(folder, LlamaConfig(**tiny.LLAMA))
    return folder


@pytest.fixture(scope="session")
def tiny_llava(tmp_path_factory):
    """The folder of a small random LLaVA, with its tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("llava")
    tiny_media.save_llava(folder)
    return folder


@pytest.fixture
def make_llm(tiny_llama):
    """Makes LLMs that work on token ids, and closes them after the test."""
    made = []

    def make(model=tiny_llama, **options):
        made.append(LLM(model, **{"skip_tokenizer_init": True} | options))
        return made[-1]

    yield make
    for llm in made:
        llm.close()


@pytest.fixture
def threaded_ranks(monkeypatch):
    """Runs the ranks of every LLM as threads."""
    monkeypatch.setattr("octavo.frontend.client.launch.DistributedExecutor", ThreadExecutor)


@pytest.fixture(scope="session")
def smol():
    with LLM(tiny.SMOL) as llm:
        yield llm
