import os

import pytest

from octavo import AsyncLLM
from tests.server.agents.scripted import ScriptedServer


@pytest.fixture(scope="session", autouse=True)
def no_settings_of_the_developers():
    """The clients read their keys, URLs and headers from the environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("OPENAI_", "ANTHROPIC_"))]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def scripted_server(talker):
    with AsyncLLM(str(talker), dtype="float32", max_model_len=2048) as llm:
        server = ScriptedServer(llm, max_stored_bytes=200_000, max_body_bytes=500_000)
        with server.listening() as url:
            server.connect(url)
            yield server


@pytest.fixture
def scripted(scripted_server):
    scripted_server.say()
    yield scripted_server
    scripted_server.running.set()
    assert not scripted_server.replies, "a reply was never asked for"
