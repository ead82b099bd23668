"""/v1/responses through OpenAI's client."""

import json

import jsonschema
import openai
import pydantic
import pytest

from octavo.server.errors import ApiError
from octavo.server.openai.responses.store import ResponseStore, Stored
from tests.server.agents.scripted import CITY, call, events_of, in_order

WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
SEARCH = {"type": "web_search"}
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def respond(server, stream=False, **fields):
    fields = {"model": "tiny", "input": "Hi"} | fields
    if not stream:
        return server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as events:
        *_, last = events
    return last.response


def result(item, output):
    return {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}


@both_ways
def test_a_broken_call_cannot_be_taken_for_a_whole_one(scripted, stream):
    broken = (call(name, input="rm -r /t").replace("}}\n", "") for name in ("shell", "weather"))
    scripted.say("".join(broken))
    tools = [{"type": "custom", "name": "shell"}, WEATHER]
    text, function = respond(scripted, stream, tools=tools).output
    assert text.content[0].text == 'shell {"input": "rm -r /t"'
    assert (function.status, function.arguments) == ("incomplete", '{"input": "rm -r /t"')


def test_a_chat_joins_the_text_around_its_calls(scripted):
    scripted.say(f"One.{call('weather')} Two.")
    tools = [{"type": "function", "function": {"name": "weather"}}]
    messages = [{"role": "user", "content": "Hi"}]
    chat = scripted.client.chat.completions.create(model="tiny", messages=messages, tools=tools)
    assert chat.choices[0].message.content == "One. Two."


@both_ways
@pytest.mark.parametrize("stored", [False, True], ids=["resent", "stored"])
def test_a_tool_loop(scripted, stream, stored):
    scripted.say(
        "<think>Two cities.</think>Looking." + call("weather", city="東京") + call("weather"),
        call("weather", city="Zürich"),
        "Rain in both.",
    )
    fields = {"tools": [WEATHER, SEARCH], "instructions": "Be brief.", "store": stored}
    history, answers = [{"role": "user", "content": "Weather?"}], iter(["wet", "which?", "damp"])
    responses = [respond(scripted, stream, input=history, **fields)]
    while calls := [item for item in responses[-1].output if item.type == "function_call"]:
        results = [result(item, next(answers)) for item in calls]
        history = [*history, *responses[-1].output, *results]
        more = {"previous_response_id": responses[-1].id, "input": results}
        responses.append(
            respond(scripted, stream, **fields, **more if stored else {"input": history})
        )

    first, second, last = responses
    reasoning, message, tokyo, bare = first.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Two cities.", "Looking.")
    assert [json.loads(each.arguments) for each in (tokyo, bare)] == [{"city": "東京"}, {}]
    assert (last.status, last.output_text) == ("completed", "Rain in both.")
    assert first.usage.output_tokens_details.reasoning_tokens == 3
    assert last.usage.input_tokens_details.cached_tokens > second.usage.input_tokens - 16
    prompt = scripted.prompts[-1]
    said = (
        "Be brief.",
        "Weather?",
        "Two cities.",
        "Looking.",
        "東京",
        "wet",
        "which?",
        "Zürich",
        "damp",
    )
    assert in_order(prompt, *said) and prompt.count("Be brief.") == 1
    assert prompt.count("<|im_start|>assistant") == 3 and "web_search" not in prompt


def test_the_prompt_and_the_sample_are_those_of_a_chat(scripted):
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    fields = {"temperature": 0.8, "top_p": 0.9, "top_logprobs": 2, "extra_body": {"seed": 5}}
    chat = scripted.client.chat.completions.create(
        model="tiny", messages=messages, max_tokens=9, logprobs=True, **fields
    )
    for stream in False, True:
        response = respond(scripted, stream, input=messages, max_output_tokens=9, **fields)
        (part,) = response.output[0].content
        assert part.text == chat.choices[0].message.content
        expected = chat.choices[0].logprobs.content
        assert [each.to_dict() for each in part.logprobs] == [each.to_dict() for each in expected]
        assert response.usage.total_tokens == chat.usage.total_tokens
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"
    assert len(set(scripted.prompts)) == 1


def test_the_order_of_events(scripted):
    scripted.say("<think>Hm.</think>Well, then." + call("weather", city="東京"))
    body = {"input": "Hi", "tools": [WEATHER], "stream": True}
    events = events_of(scripted.fetch("/v1/responses", body))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    names = [event["type"].removeprefix("response.") for event in events]
    expected = """created in_progress
        output_item.added content_part.added reasoning_text.delta reasoning_text.done
        content_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done
        content_part.done output_item.done
        output_item.added function_call_arguments.delta function_call_arguments.done
        output_item.done completed"""
    assert [a for a, b in zip(names, [*names[1:], ""], strict=True) if a != b] == expected.split()
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == output
    joined = [
        "".join(e.get("delta", "") for e in events if e.get("item_id") == i["id"]) for i in output
    ]
    assert joined == ["Hm.", "Well, then.", output[2]["arguments"]]


@both_ways
def test_namespaces_and_custom_tools(scripted, stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z\n]+"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [
        {"type": "namespace", "name": "sky", "description": "Up there.", "tools": [WEATHER]},
        patch,
    ]
    calls = call("sky__weather", city="東京") + call("patch", input="a\nb")
    scripted.say(calls, "Done.")
    function, custom = output = respond(scripted, stream, tools=tools).output
    assert (function.namespace, function.name) == ("sky", "weather")
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
    image = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    results = result(function, [image]), result(custom, [{"type": "input_text", "text": "patched"}])
    respond(scripted, stream, tools=tools, input=[*output, *results])
    assert in_order(scripted.prompts[-1], "Up there.", "[a-z", calls, "cannot see", "patched")


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [WEATHER, SEARCH]},
    ],
)
def test_a_forced_call(scripted, choice):
    tools = [WEATHER | {"name": "other"}, WEATHER, SEARCH]
    fields = {"parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    (item,) = respond(scripted, tools=tools, tool_choice=choice, **fields).output
    assert item.name == "weather"
    jsonschema.validate(json.loads(item.arguments), CITY)


def test_no_call_is_read_when_none_is_allowed(scripted):
    scripted.say(call("weather"))
    assert respond(scripted, tools=[WEATHER], tool_choice="none").output_text == call("weather")


def test_structured_output(scripted):
    class Cat(pydantic.BaseModel):
        lives: int = pydantic.Field(ge=1, le=9)

    fields = {"model": "tiny", "input": "Hi", "reasoning": {"effort": "none"}}
    assert isinstance(scripted.client.responses.parse(**fields, text_format=Cat).output_parsed, Cat)


@both_ways
def test_a_stored_response_is_only_its_keys(scripted, stream):
    scripted.say("First.", "Second.", "Third.", "Fourth.")
    responses, stranger = scripted.client.responses, scripted.client.copy(api_key="other").responses
    first = respond(scripted, stream, instructions="Only once.", metadata={"a": "b"})
    kept = responses.retrieve(first.id)
    assert (kept.output_text, kept.usage, kept.metadata) == ("First.", first.usage, {"a": "b"})
    reference = [{"type": "item_reference", "id": first.output[0].id}]
    for attempt in stranger.retrieve, stranger.delete, lambda _: stranger.create(input=reference):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    with pytest.raises(openai.BadRequestError) as caught:
        stranger.create(input="Hi", previous_response_id=first.id)
    assert caught.value.code == "previous_response_not_found"

    second = respond(scripted, stream, input=[*reference, {"role": "user", "content": "More"}])
    assert in_order(scripted.prompts[-1], "First.", "More")
    third = respond(scripted, stream, previous_response_id=first.id)
    responses.delete(first.id)
    fourth = respond(scripted, stream, previous_response_id=third.id, store=False)
    assert in_order(scripted.prompts[-1], "First.", "Third.")
    assert "Only once." not in scripted.prompts[-1]
    for gone in first, fourth:
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(gone.id)
    assert responses.retrieve(second.id).output_text == "Second."


def test_the_store_keeps_to_its_budget(scripted):
    def padded(size):
        return respond(scripted, max_output_tokens=1, metadata={"padding": "x" * size})

    old, used = padded(70_000), padded(70_000)
    assert padded(210_000).store is False
    scripted.client.responses.retrieve(old.id)
    padded(70_000)
    scripted.client.responses.retrieve(old.id)
    with pytest.raises(openai.NotFoundError, match="max_stored_bytes"):
        scripted.client.responses.retrieve(used.id)


def test_a_busy_key_evicts_only_its_own_responses():
    stored = Stored(b"x" * 1000, [], [])
    store = ResponseStore(4 * stored.size)
    store.put(1, "quiet", stored)
    assert all(store.put(2, str(number), stored) for number in range(10))
    assert store.get(1, "quiet") is store.get(2, "7") is stored
    with pytest.raises(ApiError):
        store.get(2, "6")


def test_references_count_towards_the_size_of_a_body(scripted):
    reference = {"id": respond(scripted, max_output_tokens=1).output[0].id}
    assert scripted.fetch("/v1/responses", {"input": [reference] * 5000}).status == 413


def test_too_long_a_history_is_refused_or_truncated(scripted):
    def called(number):
        ids = {"call_id": f"call{number}"}
        yield {"type": "function_call", "name": "f", "arguments": f'{{"n": {number}}}'} | ids
        yield {"type": "function_call_output", "output": f"result{number} " + "word " * 400} | ids

    items = [{"role": "user", "content": "Old"}, *called(0), {"role": "user", "content": "Task"}]
    items += [item for number in range(1, 9) for item in called(number)]
    fields = {"input": items, "instructions": "Be brief."}
    for stream in False, True:
        with pytest.raises(openai.BadRequestError) as caught:
            respond(scripted, stream, **fields)
        assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "input")

    scripted.say("Fits.", "Fits.", "Fits.")
    for limit, first in ({}, 6), ({"max_output_tokens": 5}, 5):
        respond(scripted, **fields, **limit, truncation="auto")
        prompt = scripted.prompts[-1]
        assert in_order(prompt, "Be brief.", "Task", f'"n": {first}', f"result{first}", "result8")
        assert f"result{first - 1}" not in prompt and "Old" not in prompt
    respond(scripted, input=items[:6], truncation="auto")
    assert "Old" in scripted.prompts[-1]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("input", []),
        ("input", [{"role": "robot", "content": "Hi"}]),
        ("input", [{"type": "compaction", "encrypted_content": "x"}]),
        ("input", [{"type": "function_call", "call_id": "a", "arguments": "{}"}]),
        ("input", [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("background", True),
        ("conversation", "conv_1"),
        ("max_output_tokens", 0),
        ("temperature", -1),
        ("top_logprobs", 21),
        ("text", {"format": {"type": "json_schema"}}),
        ("text", {"format": {"type": "json_schema", "schema": {"type": 1}}}),
        ("tools", [WEATHER, WEATHER]),
        ("tools", [{"type": "function", "function": {"name": "as_in_a_chat"}}]),
        ("tool_choice", "required"),
        ("tool_choice", SEARCH),
        ("tool_choice", {"type": "function", "name": "absent"}),
    ],
)
def test_refusals_name_their_field(scripted, field, value):
    with pytest.raises(openai.BadRequestError) as caught:
        respond(scripted, tools=[SEARCH], extra_body={field: value})
    assert caught.value.param == field
