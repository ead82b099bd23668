"""Constraints, tools and reasoning through the real client. The models' weights are random."""

import json
import re
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import transformers

from tests import tiny
from tests.frontend.parsers.families import FAMILIES, byte_tokenizer
from tests.server.running import Server

ASK = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "seed": 3}
CITY = {
    "$defs": {"city": {"enum": ["Zürich", "東京"]}},
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
}
SCHEMAS = {"weather": CITY, "now": {"const": {}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
TAGS = {"properties": {"tags": {"type": "array", "uniqueItems": True}}, "required": ["tags"]}
CITY_FORMAT = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    nickname: str | None = pydantic.Field(max_length=4)


def summary(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning", ""), message.content or "", calls, choice.finish_reason


def ask(client, **fields):
    """The choices, once they have proved the same streamed."""
    fields = ASK | {"max_tokens": 300} | fields
    whole = client.chat.completions.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot.choices
    assert list(map(summary, streamed)) == list(map(summary, whole))
    for choice in *whole, *streamed:
        for call in choice.message.tool_calls or ():
            assert re.fullmatch(r"call_\w{24}|[0-9a-z]{9}", call.id) and call.type == "function"
    return whole


def assert_valid_calls(choice, finish_reason="tool_calls"):
    assert choice.finish_reason == finish_reason and choice.message.tool_calls
    for call in choice.message.tool_calls:
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[call.function.name])


def test_parse(client):
    choices = client.chat.completions.parse(**ASK, n=4, response_format=Owner).choices
    assert all(isinstance(choice.message.parsed, Owner) for choice in choices)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "max_tokens": 3}, r"(?s)\{.*"),
        ({"response_format": CITY_FORMAT}, r'\{\s*"city"\s*:\s*"(Zürich|東京)"\s*\}'),
        ({"structured_outputs": {"regex": "[0-9]{4}", "json": None}}, "[0-9]{4}"),
        ({"guided_json": CITY, "guided_whitespace_pattern": " "}, r'\{ ?"city" ?: ?"\w+" ?\}'),
        ({"guided_regex": "x+y"}, "x+y?"),
        ({"guided_choice": ["yes", "no"], "response_format": {"type": "text"}}, "yes|no"),
        ({"guided_grammar": 'root ::= "a" [bc]'}, "a[bc]"),
    ],
)
def test_every_spelling_on_both_routes(client, fields, pattern):
    (choice,) = ask(client, extra_body=fields)
    completion = client.completions.create(
        model="tiny", prompt="Hi", max_tokens=200, extra_body=fields
    )
    for text in choice.message.content, completion.choices[0].text:
        assert re.fullmatch(pattern, text), text


def function(**fields):
    return [{"type": "function", "function": {"name": "f"} | fields}]


def allowed(mode, *names):
    tools = [tool for name in names for tool in function(name=name)]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"type": 1}}}, "response_format"),
        ({"structured_outputs": {}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "("}, "stream": True}, "structured_outputs"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "a", "response_format": CITY_FORMAT}, "response_format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "any", "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": function()[0], "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": allowed("auto", "f"), "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": allowed("required"), "tools": TOOLS}, "tool_choice"),
        ({"tool_choice": {"type": "allowed_tools"}, "tools": TOOLS}, "tool_choice"),
        ({"tools": function(parameters=TAGS, strict=True)}, "tools"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"tools": function(name='a"b')}, "tools"),
        ({"tools": function(parameters={"type": "string"})}, "tools"),
        ({"tools": function(parameters={"$ref": "#/no"}), "tool_choice": "required"}, "tools"),
    ],
)
def test_refusals_name_their_field(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**ASK, max_tokens=1, extra_body=fields)
    assert caught.value.param == param


def test_required_and_named_calls(client):
    choices = ask(client, tools=TOOLS, tool_choice="required", n=8, max_tokens=2000)
    for choice in choices:
        assert_valid_calls(choice)
        assert choice.message.content is None
    assert max(len(choice.message.tool_calls) for choice in choices) > 1

    for choice in ask(client, tools=TOOLS, tool_choice="required", n=8, parallel_tool_calls=False):
        assert len(choice.message.tool_calls) == 1

    (choice,) = ask(client, tools=TOOLS, tool_choice=function(name="weather")[0])
    assert_valid_calls(choice, "stop")
    assert [call.function.name for call in choice.message.tool_calls] == ["weather"]


def test_a_forced_call_obeys_what_it_can_of_a_schema_that_is_not_strict(client):
    (choice,) = ask(client, tools=function(parameters=TAGS), tool_choice="required", max_tokens=60)
    assert re.match(r'\{\s*"tags"\s*:\s*\[', choice.message.tool_calls[0].function.arguments)


def test_store_and_prediction_change_nothing(client):
    prediction = {"type": "content", "content": "Hello"}
    plain = ask(client, max_tokens=4)
    assert (
        ask(client, max_tokens=4, store=True, metadata={"a": "b"}, prediction=prediction) == plain
    )


def test_a_call_and_its_result_reach_the_model(client, tokenizer):
    message = ask(client, tools=TOOLS, tool_choice=function(name="now")[0])[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    answer = client.chat.completions.create(
        **ASK | {"messages": [*ASK["messages"], message, result]},
        tools=TOOLS,
        max_tokens=1,
        extra_body={"return_token_ids": True},
    )
    assert re.search(r'(?s)weather.*Hi.*"now".*noon', tokenizer.decode(answer.prompt_token_ids))


def test_auto_reads_the_calls_that_a_model_writes_and_none_does_not(client, tokenizer):
    text = 'Hm.\n<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>'
    dictated = {"tools": TOOLS, "extra_body": {"guided_choice": [text]}}
    dictated["logit_bias"] = {tokenizer.convert_tokens_to_ids("H"): 100}  # Or it may just call.
    read = "", "Hm.", [("weather", '{"city": "東京"}')], "tool_calls"
    assert summary(ask(client, **dictated)[0]) == read
    assert summary(ask(client, **dictated, tool_choice="none")[0]) == ("", text, [], "stop")


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """A model whose markers are special tokens, with Granite's calls and Qwen's reasoning."""
    folder = tmp_path_factory.mktemp("thinker")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.add_tokens(["<think>", "</think>", "<|tool_call|>"], special_tokens=True)
    tokenizer.chat_template = (
        "<think>{{ tools }}<|start_of_role|>{% for m in messages %}{{ m.content }}.{% endfor %}"
        "{{ ending }}"
    )
    tokenizer.save_pretrained(folder)
    tiny.save_model(folder, transformers.LlamaConfig(**tiny.LLAMA | {"vocab_size": len(tokenizer)}))
    with Server(folder / "log", folder, "--served-model-name", "tiny") as server:
        yield server.client


OPEN_THINK, END_THINK, CALL = 49152, 49153, 49154


def test_constraints_apply_after_reasoning(thinker):
    opened = {"chat_template_kwargs": {"ending": "<think>\n"}}
    fields = {"extra_body": opened, "logit_bias": {END_THINK: 11}, "n": 4}
    answers = ask(thinker, **fields, response_format=CITY_FORMAT)
    for choice in answers:
        jsonschema.validate(json.loads(choice.message.content), CITY)
    calls = ask(thinker, **fields, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    for choice in calls:
        assert_valid_calls(choice)
    assert any(summary(choice)[0] for choice in answers) and any(summary(c)[0] for c in calls)

    opened["include_reasoning"] = False
    assert not any(summary(choice)[0] for choice in ask(thinker, **fields, max_tokens=9))


def test_a_strict_tool_is_enforced_when_the_model_chooses_to_call_it(thinker):
    strict = function(name="weather", parameters=CITY, strict=True)
    choices = ask(thinker, tools=strict, logit_bias={CALL: 11}, n=4, parallel_tool_calls=False)
    for choice in choices:
        assert_valid_calls(choice)
    assert any(choice.message.content for choice in choices)
    assert ask(thinker, tools=strict, max_tokens=5)[0].message.tool_calls is None


def test_one_strict_tool_leaves_the_others_free(thinker):
    tools = function(name="weather", parameters=CITY, strict=True) + function(parameters=TAGS)
    choices = ask(thinker, tools=tools, logit_bias={CALL: 100}, n=8, max_tokens=70)
    calls = [choice.message.tool_calls[0].function for choice in choices]
    begins = {(c.name, re.match(r'\{\s*("city"|"tags"|)', c.arguments)[1]) for c in calls}
    assert begins == {("weather", '"city"'), ("f", "")}


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_allowed_tools_are_called_though_the_model_sees_all(thinker, mode):
    fields = {"tools": TOOLS, "tool_choice": allowed(mode, "now"), "max_tokens": 60}
    choices = ask(thinker, **fields, logit_bias={CALL: 100}, n=8)
    assert {call.function.name for c in choices for call in c.message.tool_calls} == {"now"}
    assert bool(ask(thinker, **fields, logit_bias={OPEN_THINK: -100})[0].message.tool_calls) == (
        mode == "required"
    )
    prompts = [
        thinker.chat.completions.create(**ASK, **fields | change).usage.prompt_tokens
        for change in ({}, {"tool_choice": "auto"})
    ]
    assert prompts[0] == prompts[1]


def test_a_stop_string_ends_the_answer_and_not_its_reasoning(thinker):
    opened = {"chat_template_kwargs": {"ending": "<think>\n"}}
    choices = ask(thinker, extra_body=opened, logit_bias={END_THINK: 8}, n=4, stop="e")
    for reasoning, content, _, finish_reason in map(summary, choices):
        assert "e" not in content and finish_reason == "stop" and "</think>" not in reasoning
    assert any("e" in summary(choice)[0] and summary(choice)[1] for choice in choices)


def test_no_reasoning_effort_gives_no_reasoning(thinker):
    fields = {"extra_body": {"chat_template_kwargs": {"ending": "<think>\n"}}, "max_tokens": 3}
    for effort, reasons in ("none", False), ("low", True):
        reasoning, content, *_ = summary(ask(thinker, **fields, reasoning_effort=effort)[0])
        assert (bool(reasoning), bool(content)) == (reasons, not reasons)


def test_reasoning_that_is_sent_back_reaches_the_model(thinker):
    fields = {"extra_body": {"chat_template_kwargs": {"ending": "<think>"}}, "max_tokens": 20}
    message = ask(thinker, **fields)[0].message

    def prompt_tokens(earlier):
        messages = [*ASK["messages"], earlier, *ASK["messages"]]
        return thinker.chat.completions.create(
            **ASK | {"messages": messages}, **fields
        ).usage.prompt_tokens

    assert prompt_tokens(message) > prompt_tokens({"role": "assistant", "content": ""}) + 15


def test_a_reply_that_the_client_began_in_its_reasoning_goes_on_there(thinker):
    messages = [*ASK["messages"], {"role": "assistant", "content": "<think>Let me"}]
    fields = {"messages": messages, "extra_body": {"continue_final_message": True}, "max_tokens": 3}
    reasoning, content, *_ = summary(ask(thinker, **fields)[0])
    assert reasoning and not content


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4"])
def test_a_family_needs_no_flag(tmp_path, name):
    family = FAMILIES[name]
    tokenizer = byte_tokenizer(family.tokens.split())
    tokenizer.chat_template = family.template
    tokenizer.save_pretrained(tmp_path)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "eos_token_id": 256}
    tiny.save_model(tmp_path, transformers.LlamaConfig(**tiny.LLAMA | sizes))
    end_of_reasoning = tokenizer.encode(family.reasoning.closing)[0]
    bias = {end_of_reasoning: 3, tokenizer.encode("analysis")[0]: 2}
    fields = {"reasoning_effort": "high", "logit_bias": bias, "max_tokens": 2000}
    with Server(tmp_path / "log", tmp_path, "--served-model-name", "tiny") as server:
        client, messages = server.client, list(ASK["messages"])
        for _ in range(2):
            choices = ask(
                client, **fields, messages=messages, tools=TOOLS, tool_choice="required", n=6
            )
            for choice in choices:
                assert_valid_calls(choice)
                assert choice.message.content is None
            assert any(summary(choice)[0] for choice in choices)
            messages.append(message := choices[0].message)
            for call in message.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": "Sun."})
        for choice in ask(client, **fields, messages=messages, response_format=CITY_FORMAT, n=4):
            jsonschema.validate(json.loads(choice.message.content), CITY)
        for stop in {"<|call|>", "<|tool_response>"} & set(family.tokens.split()):
            (choice,) = ask(client, logit_bias={tokenizer.convert_tokens_to_ids(stop): 100})
            assert summary(choice) == ("", "", [], "stop")
