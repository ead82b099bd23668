"""/v1/messages through Anthropic's client."""

import json
import re

import anthropic
import jsonschema
import pytest

from octavo import AsyncLLM
from tests.server.agents.scripted import CITY, ScriptedServer, call, events_of, in_order
from tests.server.running import KEY

WEATHER = {"name": "weather", "description": "The sky.", "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
HI = [{"role": "user", "content": "Hi"}]
NO_THINKING = {"thinking": {"type": "disabled"}}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def ask(server, stream=False, **fields):
    fields = {"model": "tiny", "messages": HI, "max_tokens": 32000} | fields
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop(scripted, stream, display):
    scripted.say(
        "<think>Two cities.</think>Looking." + call("weather", city="東京") + call("weather"),
        call("weather", city="Zürich"),
        "Rain in both.",
    )
    fields = {"tools": [WEATHER, SEARCH], "thinking": {"type": "adaptive", "display": display}}
    history, answers, replies = [*HI], iter(["wet", "which?", "damp"]), []
    while not replies or replies[-1].stop_reason == "tool_use":
        billing = f"x-anthropic-billing-header: cch={len(replies)};"
        system = [{"type": "text", "text": text} for text in (billing, "Be brief.")]
        replies.append(ask(scripted, stream, messages=history, system=system, **fields))
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": next(answers)}
            | {"is_error": not block.input}
            for block in replies[-1].content
            if block.type == "tool_use"
        ]
        history += [
            {"role": "assistant", "content": replies[-1].content},
            {"role": "user", "content": results},
            {"role": "system", "content": f"Reminder {len(replies)}."},
        ]

    first, second, last = replies
    thinking, text, tokyo, bare = first.content
    assert (
        thinking.thinking == ("" if display == "omitted" else "Two cities.") and thinking.signature
    )
    assert (text.text, tokyo.input, bare.input) == ("Looking.", {"city": "東京"}, {})
    assert (last.stop_reason, last.content[0].text) == ("end_turn", "Rain in both.")
    assert last.usage.cache_read_input_tokens > prompt_tokens(second) - 16
    prompt = scripted.prompts[-1]
    said = "Be brief.", "Two cities.", "東京", "wet", "failed", "which?", "Reminder 1", "damp"
    assert in_order(prompt, "The sky.", *said, "system\nReminder 2")
    assert "billing" not in prompt and "web_search" not in prompt
    count = scripted.anthropic.messages.count_tokens
    counted = count(model="tiny", messages=history[:-3], system=system, **fields)
    assert counted.input_tokens == prompt_tokens(last)


@both_ways
def test_the_prompt_and_the_sample_are_those_of_a_chat(scripted, stream):
    fields = {"model": "tiny", "max_tokens": 9, "extra_body": {"seed": 5, "temperature": 0.8}}
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    chat = scripted.client.chat.completions.create(messages=messages, **fields)
    message = ask(scripted, stream, system="x-anthropic-billing-header: a\nBe brief.", **fields)
    assert message.content[0].text == chat.choices[0].message.content
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 9)
    assert prompt_tokens(message) == chat.usage.prompt_tokens and len(set(scripted.prompts)) == 1


def test_the_order_of_events(scripted):
    scripted.say("<think>Hm.</think>Well, then." + call("weather", city="東京"))
    body = {"messages": HI, "max_tokens": 99, "tools": [WEATHER], "stream": True}
    events = events_of(scripted.fetch("/v1/messages?beta=true", body))
    names = [event.get("delta", {}).get("type", event["type"]) for event in events]
    expected = """message_start
        content_block_start thinking_delta signature_delta content_block_stop
        content_block_start text_delta content_block_stop
        content_block_start input_json_delta content_block_stop
        message_delta message_stop"""
    assert [a for a, b in zip(names, [*names[1:], ""], strict=True) if a != b] == expected.split()
    assert events[0]["message"]["usage"] | {"output_tokens": 1} == events[-2]["usage"] | {
        "output_tokens": 1
    }


@both_ways
def test_a_stop_sequence_and_a_begun_answer(scripted, stream):
    scripted.say(" two, three, four")
    messages = [*HI, {"role": "assistant", "content": "One,"}]
    message = ask(scripted, stream, messages=messages, stop_sequences=["three"])
    assert scripted.prompts[0].endswith("assistant\nOne,") and message.content[0].text == " two, "
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "three")


@both_ways
def test_a_call_that_is_cut_short_comes_back_as_text(scripted, stream):
    scripted.say(call("weather", city="a b c d e f g h i j k l m n o p q r s t u v w x y z"))
    message = ask(scripted, stream, tools=[WEATHER], max_tokens=30)
    assert message.stop_reason == "max_tokens" and "a b c" in message.content[0].text


@both_ways
@pytest.mark.parametrize("arguments", ['{"city": "Oslo", "day": 1', '{"city": Oslo}'])
def test_a_broken_call_comes_back_as_text(scripted, stream, arguments):
    scripted.say(f'Hm.<tool_call>{{"name": "weather", "arguments": {arguments}</tool_call> So.')
    message = ask(scripted, stream, tools=[WEATHER])
    assert [block.text for block in message.content] == ["Hm.", f"weather {arguments} So."]
    assert message.stop_reason == "end_turn"


@both_ways
def test_blocks_come_in_the_order_that_they_were_written(scripted, stream):
    scripted.say(f"One.{call('weather')}Two.{call('weather')}Three.")
    blocks = ask(scripted, stream, tools=[WEATHER]).content
    assert [getattr(block, "text", None) for block in blocks] == [
        "One.",
        None,
        "Two.",
        None,
        "Three.",
    ]


@pytest.mark.parametrize("eager", [False, True])
def test_arguments_come_in_pieces_if_the_tool_asks(scripted, eager):
    scripted.say(call("weather", city=" ".join("abcdefghijklmnopqrstuvwxyz" * 4)))
    tools = [WEATHER | {"eager_input_streaming": eager}]
    body = {"messages": HI, "max_tokens": 999, "tools": tools, "stream": True}
    events = events_of(scripted.fetch("/v1/messages", body))
    pieces = [
        each["delta"]["partial_json"] for each in events if "index" in each and "delta" in each
    ]
    assert (len(pieces) > 1) == eager and json.loads("".join(pieces))["city"].endswith("y z")


def test_the_client_lists_the_models(scripted):
    (model,) = scripted.anthropic.models.list()
    assert model.id == "tiny" and scripted.anthropic.models.retrieve("tiny") == model


@pytest.mark.parametrize(
    "choice",
    [{"type": "tool", "name": "weather"}, {"type": "any", "disable_parallel_tool_use": True}],
)
def test_a_forced_call(scripted, choice):
    message = ask(scripted, tools=[WEATHER, SEARCH], tool_choice=choice, **NO_THINKING)
    (block,) = message.content
    assert message.stop_reason == "tool_use" and scripted.prompts[0].endswith("</think>")
    jsonschema.validate(block.input, CITY)


def test_a_system_message_changes_the_tools(scripted):
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
        {"type": "tool_addition", "tool": {"definition": WEATHER | {"name": "tide"}}},
    ]
    scripted.say(call("tide", city="東京"))
    message = ask(scripted, tools=[WEATHER], messages=[*HI, {"role": "system", "content": changes}])
    assert message.content[0].name == "tide" and "weather" not in scripted.prompts[0]


@pytest.mark.parametrize(("key", "status"), [(KEY, 200), ("wrong", 401)])
def test_the_key_may_be_in_x_api_key(scripted, key, status):
    response = scripted.fetch("/v1/messages/count_tokens", {"messages": HI}, {"x-api-key": key})
    assert response.status == status


def test_structured_output(scripted):
    config = {"format": {"type": "json_schema", "schema": CITY}}
    (block,) = ask(scripted, output_config=config, **NO_THINKING).content
    jsonschema.validate(json.loads(block.text), CITY)


def test_documents_and_the_blocks_of_another_server(scripted):
    source = {"type": "text", "media_type": "text/plain", "data": "Owls hunt."}
    earlier = [
        {"type": "redacted_thinking", "data": "secret"},
        {"type": "thinking", "thinking": "", "signature": "c2VjcmV0"},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"q": "secret"}},
        {"type": "tool_use", "id": "b", "name": "find", "input": {}},
    ]
    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": "b", "content": found}
    messages = [
        {"role": "user", "content": [{"type": "document", "title": "Birds", "source": source}]},
        {"role": "assistant", "content": earlier},
        {"role": "user", "content": [{"type": "text", "text": "Go on."}, result]},
    ]
    ask(scripted, messages=messages, max_tokens=1)
    assert in_order(scripted.prompts[0], "Birds", "Owls hunt.", "find", "weather", "Go on.")
    assert "secret" not in scripted.prompts[0]


@pytest.mark.parametrize("words", [3000, 60_000], ids=["tokenised", "refused early"])
def test_too_long_a_prompt_is_told_as_claude_code_expects(scripted, words):
    messages = [{"role": "user", "content": "word " * words}]
    with pytest.raises(anthropic.BadRequestError) as caught:
        ask(scripted, True, messages=messages)
    told = re.match(
        r"prompt is too long: (\d+) tokens > 2047 maximum", caught.value.body["error"]["message"]
    )
    counted = scripted.anthropic.messages.count_tokens(model="tiny", messages=messages)
    assert int(told[1]) == counted.input_tokens > words


def test_max_tokens_is_clamped_to_the_context(scripted):
    messages = [{"role": "user", "content": "word " * 2020}]
    message = ask(scripted, messages=messages, extra_body={"ignore_eos": True})
    assert prompt_tokens(message) + message.usage.output_tokens == 2048
    assert message.stop_reason == "max_tokens"


def test_and_to_a_smaller_cache(talker):
    with AsyncLLM(str(talker), dtype="float32", kv_cache_memory_bytes=64 * 512) as llm:
        server = ScriptedServer(llm)
        with server.listening() as url:
            server.connect(url)
            message = ask(server, extra_body={"ignore_eos": True})
            assert prompt_tokens(message) + message.usage.output_tokens == 65
            with pytest.raises(anthropic.BadRequestError, match="tokens > 64 maximum"):
                ask(server, system="word " * 64)


PDF = {
    "type": "document",
    "source": {"type": "base64", "media_type": "application/pdf", "data": ""},
}


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"max_tokens": 0}, "invalid_request_error", "max_tokens"),
        ({"messages": []}, "invalid_request_error", "messages"),
        ({"messages": [{"role": "user", "content": [PDF]}]}, "invalid_request_error", "document"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "invalid_request_error", "Anthropic"),
        ({"tool_choice": {"type": "tool", "name": "f"}}, "invalid_request_error", "tool_choice"),
        (
            {"stop_sequences": list(map(str, range(65)))},
            "invalid_request_error",
            "max_stop_strings",
        ),
        ({"extra_headers": {"Authorization": "Bearer no"}}, "authentication_error", "x-api-key"),
        ({"extra_body": {"thread": {"type": "continue"}}}, "not_found_error", "thread_not_found"),
        ({"extra_body": {"mcp_servers": [{"name": "a"}]}}, "invalid_request_error", "mcp_servers"),
        ({"model": "claude"}, "not_found_error", "use 'tiny'"),
        ({"system": "x" * 500_000}, "request_too_large", "max_body_bytes"),
    ],
)
def test_errors_have_the_protocols_shape(scripted, fields, kind, cause):
    with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
        ask(scripted, **fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
