"""What both protocols owe to the server's one path: keys, limits, metrics and cancellation."""

import json

import anthropic
import hypothesis
import openai
import pytest
from hypothesis import strategies as st

from octavo.engine.engine import Engine
from octavo.server.chat.blocks import BlockWriter
from octavo.server.chat.events import ChatUpdate, Finish, Reasoning, ReplyDelta, Text, ToolCall
from octavo.server.generation import Usage
from tests.server.agents.scripted import events_of
from tests.server.running import KEY
from tests.waiting import wait_until

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
each_route = pytest.mark.parametrize("path", [RESPONSES, MESSAGES])


def body_of(path, content="Hi", limit=1, **fields):
    listed = [{"role": "user", "content": content}]
    if path == RESPONSES:
        return {"input": listed, "max_output_tokens": limit} | fields
    return {"messages": listed, "max_tokens": limit} | fields


@each_route
def test_keys_and_salts_share_no_cached_prefix(scripted, path):
    def is_cached(key, **fields):
        body = body_of(path, path * 20, **fields)
        usage = json.loads(scripted.fetch(path, body, {"Authorization": f"Bearer {key}"}).data)[
            "usage"
        ]
        return bool(
            usage.get(
                "cache_read_input_tokens",
                usage.get("input_tokens_details", {}).get("cached_tokens"),
            )
        )

    assert [is_cached(key) for key in (KEY, "other", KEY)] == [False, False, True]
    assert not is_cached(KEY, cache_salt="mine")
    assert is_cached(KEY, prompt_cache_key="another conversation")


@each_route
def test_metrics_count_the_request(scripted, path):
    names = "generation_tokens_total", "time_to_first_token_seconds_count"
    before = list(map(scripted.metric, names))
    scripted.json(path, body_of(path, limit=5, ignore_eos=True))
    assert list(map(scripted.metric, names)) == [before[0] + 5, before[1] + 1]


@each_route
def test_a_full_queue_is_a_429(scripted, path, monkeypatch):
    monkeypatch.setattr(scripted.service, "open_sequences", 8)
    response = scripted.fetch(path, body_of(path))
    assert (response.status, response.getheader("Retry-After")) == (429, "1")
    assert json.loads(response.data)["error"]["type"] == "rate_limit_error"


@each_route
@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts(scripted, path, stream):
    aborted = scripted.metric("request_success_total", finished_reason="abort")
    scripted.say("Never said.")
    scripted.running.clear()
    connection = scripted.send(path, body_of(path, limit=99, stream=stream))
    wait_until(lambda: scripted.prompts)
    connection.close()
    wait_until(lambda: scripted.metric("request_success_total", finished_reason="abort") > aborted)
    scripted.running.set()
    scripted.wait_until_idle()
    assert scripted.service.open_sequences == 0


@pytest.mark.parametrize(("path", "sign"), [(RESPONSES, b"in_progress\n"), (MESSAGES, b"ping\n")])
def test_a_silent_stream_is_kept_alive(scripted, path, sign, monkeypatch):
    monkeypatch.setattr("octavo.server.http.responses.KEEP_ALIVE_SECONDS", 0.01)
    scripted.say("At last.")
    scripted.running.clear()
    response = scripted.send(path, body_of(path, limit=99, stream=True)).getresponse()
    response.data = b""
    while response.data.count(sign) < 4:
        response.data += response.readline()
    scripted.running.set()
    response.data += response.read()
    first, *_, last = events = events_of(response)
    assert first["type"] in ("response.created", "message_start")
    assert last["type"] in ("response.completed", "message_stop")
    assert [event.get("sequence_number", i) for i, event in enumerate(events)] == [
        *range(len(events))
    ]


def test_both_clients_raise_on_a_failure_in_a_stream(scripted, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: 1 / 0 if self.busy else step(self))
    with pytest.raises(openai.APIError, match="ZeroDivisionError"):
        list(scripted.client.responses.create(**body_of(RESPONSES), stream=True))
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(scripted.anthropic.messages.create(**body_of(MESSAGES), model="tiny", stream=True))
    failed = events_of(scripted.fetch(RESPONSES, body_of(RESPONSES, stream=True)))[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "server_error",
    )


KINDS = """message reasoning function_call function_call_output custom_tool_call item_reference
    additional_tools namespace custom function allowed_tools input_image text image document
    thinking tool_use tool_result search_result"""
KEYS = """role content text id call_id name namespace arguments input output summary tools source
    data image_url thinking signature tool_use_id format parameters input_schema mode"""
ODD = st.recursive(
    st.sampled_from([None, 1, "", "a", "user", "assistant", "auto", [], {}]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.fixed_dictionaries(
            {"type": st.sampled_from(KINDS.split()) | inner},
            optional=dict.fromkeys(KEYS.split(), inner),
        )
    ),
    max_leaves=30,
)


@pytest.mark.extended
@hypothesis.settings(max_examples=150, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(ODD, st.sampled_from(["user", "assistant"]))
def test_no_odd_item_or_block_is_a_server_error(scripted, value, role):
    listed = [{"role": role, "content": [value]}]
    for path, fields in [
        *((RESPONSES, {"input": each}) for each in ([value], listed)),
        (MESSAGES, {"messages": listed}),
        *((path, {"tools": [value]}) for path in (RESPONSES, MESSAGES)),
        (RESPONSES, {"tool_choice": value}),
    ]:
        assert scripted.fetch(path, body_of(path) | fields).status < 500


class Recorder(BlockWriter):
    def holds(self, name):
        return False

    def opened(self, block):
        yield "(", block.index

    def extended(self, block, piece):
        yield piece, block.index

    def closed(self, block):
        yield ")", block.index


@hypothesis.given(st.text("rtca", max_size=12))
def test_blocks_never_overlap_and_lose_nothing(letters):
    events, calls = [], 0
    for letter in letters:
        if letter in "rt":
            events.append({"r": Reasoning, "t": Text}[letter](letter))
        elif letter == "a" and events and isinstance(events[-1], ToolCall):
            events.append(ToolCall(calls - 1, str(calls)))
        else:
            events.append(ToolCall(calls, str(calls := calls + 1), "id", "f"))
    writer, reply = Recorder(0), ReplyDelta(0, [*events, Finish("stop", None)], [], None)
    written = writer.render(ChatUpdate([reply], Usage(0, 0, 0), [], None))
    assert written == [(mark, b.index) for b in writer.blocks for mark in ("(", *b.pieces, ")")]
    assert all(len(set(block.pieces)) == 1 for block in writer.blocks)
    assert sum(len(block.pieces) for block in writer.blocks) == len(letters)
