import gc

import hypothesis
import pytest
import torch

from octavo import LLM
from tests import tiny, tiny_media
from tests.executor.threads import ThreadExecutor

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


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
    monkeypatch.setattr("octavo.frontend.launch.DistributedExecutor", ThreadExecutor)


@pytest.fixture(scope="session")
def smol():
    with LLM(tiny.SMOL) as llm:
        yield llm
