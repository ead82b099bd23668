"""A real mixture of experts, through the server."""

import json

import pytest
import transformers

from tests import tiny
from tests.server.running import Server

pytestmark = pytest.mark.extended

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
    },
}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    flags = "--dtype float32 --max-model-len 1024 --enable-auto-tool-choice"
    with Server(tmp_path_factory.mktemp("granite") / "log", GRANITE, *flags.split()) as server:
        yield server.client


def widened_as_it_runs():
    """transformers' float32 model, for one pass, with only one block in float32 at a time."""

    def widen(block, *_):
        block.float()

    def drop(block, *_):
        block.to("meta")

    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype="bfloat16")
    for block in model.model.layers:
        block.register_forward_pre_hook(widen)
        block.register_forward_hook(drop)
    for module in model.model.embed_tokens, model.model.norm, model.lm_head:
        module.float()
    return model


def test_logprobs_match_transformers(client):
    text = "Bees turn nectar into honey, and store it in combs of wax. In 1851, a"
    prompt = transformers.AutoTokenizer.from_pretrained(GRANITE).encode(text)
    (choice,) = client.completions.create(
        model=GRANITE, prompt=prompt, echo=True, logprobs=0, max_tokens=1, temperature=0
    ).choices
    expected = tiny.reference_logprobs(widened_as_it_runs(), prompt)
    tokens = [*prompt[1:], expected[-1].argmax()]
    wanted = expected[range(len(tokens)), tokens].tolist()
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(wanted, abs=2e-3)


def test_it_calls_a_tool(client):
    (choice,) = client.chat.completions.create(
        model=GRANITE,
        messages=[{"role": "user", "content": "What is the weather in Lisbon right now?"}],
        tools=[{"type": "function", "function": WEATHER}],
        temperature=0,
        max_tokens=48,
    ).choices
    assert choice.finish_reason == "tool_calls", choice.message
    (call,) = choice.message.tool_calls
    assert call.function.name == "get_weather"
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}
