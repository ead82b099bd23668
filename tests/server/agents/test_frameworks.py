"""Agent frameworks with their defaults, which are told nothing but the server's URL and key."""

import asyncio
import json
from contextlib import closing

import pydantic
import pytest

from tests.server.agents.scripted import call, in_order
from tests.server.running import KEY

pytestmark = [
    pytest.mark.extended,  # Importing the frameworks takes seconds.
    pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"]),
]


class Report(pydantic.BaseModel):
    wettest: str


def weather(city: str) -> str:
    """The weather in a city."""
    return {"Bern": "drizzle", "Oslo": "sleet"}[city]


@pytest.fixture(autouse=True)
def environment(scripted, monkeypatch):
    for name, url in ("OPENAI", f"{scripted.url}/v1"), ("ANTHROPIC", scripted.url):
        monkeypatch.setenv(f"{name}_BASE_URL", url)
        monkeypatch.setenv(f"{name}_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # Or traces would go to OpenAI.


@pytest.fixture(scope="module")
def loop():
    """One for all tests, since a framework keeps its connections between runs."""
    with closing(asyncio.new_event_loop()) as loop:
        yield loop


def dictate(scripted, answer):
    first = "<think>Start south.</think>\n" + call("weather", city="Bern")
    scripted.say(first, call("weather", city="Oslo"), answer)


def assert_whole_history(scripted):
    said = "The weather in a city.", "Be brief.", "Where?", "Start south.", "drizzle", "sleet"
    assert in_order(scripted.prompts[-1], *said), scripted.prompts[-1]


@pytest.mark.parametrize("chained", [False, True], ids=["resent", "stored"])
def test_openai_agents(scripted, loop, stream, chained):
    import agents

    agents.set_tracing_disabled(True)
    dictate(scripted, json.dumps({"wettest": "Oslo"}))
    tools = [agents.function_tool(weather), agents.WebSearchTool()]
    agent = agents.Agent(
        "Guide", instructions="Be brief.", model="tiny", tools=tools, output_type=Report
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, "Where?", auto_previous_response_id=chained)
        result = agents.Runner.run_streamed(agent, "Where?", auto_previous_response_id=chained)
        async for _ in result.stream_events():
            pass
        return result

    assert loop.run_until_complete(run()).final_output == Report(wettest="Oslo")
    assert_whole_history(scripted)


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(scripted, loop, stream, provider):
    import pydantic_ai

    dictate(scripted, call("final_result", wettest="Oslo"))
    agent = pydantic_ai.Agent(
        f"{provider}:tiny", instructions="Be brief.", tools=[weather], output_type=Report
    )

    async def run():
        if not stream:
            return (await agent.run("Where?")).output
        async with agent.run_stream("Where?") as result:
            return await result.get_output()

    assert loop.run_until_complete(run()) == Report(wettest="Oslo")
    assert_whole_history(scripted)


def test_anthropics_tool_runner(scripted, stream):
    import anthropic

    dictate(scripted, "Oslo.")
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="tiny",
        max_tokens=4096,
        system="Be brief.",
        messages=[{"role": "user", "content": "Where?"}],
        tools=[anthropic.beta_tool(weather)],
        stream=stream,
    )
    assert runner.until_done().content[0].text == "Oslo."
    assert_whole_history(scripted)
