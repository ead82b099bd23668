import pytest
import transformers

from octavo import AsyncLLM
from octavo.server.options import ApiOptions
from octavo.server.service import Service
from tests import tiny
from tests.server.running import KEY, Server


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(tiny.SMOL)


@pytest.fixture(scope="session")
def talker(tmp_path_factory, tokenizer):
    """The folder of a small random Llama with SmolLM2's tokenizer and a long context."""
    folder = tmp_path_factory.mktemp("talker")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 32768}
    tiny.save_model(folder, transformers.LlamaConfig(**tiny.LLAMA | sizes))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def reference(talker):
    return transformers.AutoModelForCausalLM.from_pretrained(talker)


@pytest.fixture(scope="session")
def server(talker, tmp_path_factory):
    flags = (
        f"--dtype float32 --served-model-name tiny alias --api-key other --api-key {KEY} "
        f"--max-n 8 --max-prompts 16 --max-open-sequences 64 --max-body-bytes 2000000 "
        f"--root-path /llm --allowed-origins https://app.example --log-stats-interval 0.2"
    )
    with Server(tmp_path_factory.mktemp("server") / "log", talker, *flags.split()) as running:
        yield running


@pytest.fixture(scope="module")
def service(talker):
    """Over an engine in this process, where a test can watch and break it."""
    with AsyncLLM(str(talker), dtype="float32") as llm:
        yield Service(llm, "tiny", ApiOptions(tool_call_parser="mistral"), capacity=8)


@pytest.fixture
def client(server):
    return server.client
