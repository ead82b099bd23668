"""A second API beside OpenAI's, made of nothing but what the server offers to any API."""

import asyncio
import json

import pytest
from fastapi import APIRouter
from starlette.datastructures import Headers

from octavo.engine.engine import Engine
from octavo.server.app import APIS, build_app
from octavo.server.bodies import Body
from octavo.server.chat.conversation import Conversation, render_prompt
from octavo.server.chat.replies import ReplyFormat
from octavo.server.chat.tools import Tools
from octavo.server.chat.turn import ChatTurn
from octavo.server.endpoint import Endpoint, EventStream
from octavo.server.generation import GenerationOptions
from octavo.server.http.apis import BEARER, Api, KeyHeader
from octavo.server.options import HttpOptions

KEY = {"X-Key": "k"}
SAMPLING = {"max_tokens": 40, "seed": 1}
TOOLS = [{"function": {"name": "now"}}]


class Question(Body, kw_only=True):
    text: str
    call: bool = False


async def ask(context, body):
    def render(update):
        lines = [
            {"type": type(event).__name__}
            | {name: getattr(event, name) for name in event.__struct_fields__}
            | {"tokens": update.usage.generated_tokens}
            for event in update.replies[0].events
        ]
        return "".join(f"{json.dumps(line)}\n" for line in lines).encode()

    service, tools = context.service, Tools.read(TOOLS)
    tools = tools.with_choice(["now"] * body.call, required=body.call, parallel=False)
    messages = [{"role": "user", "content": body.text}]
    prompt = render_prompt(service, Conversation(messages=messages, tools=tools))
    options = GenerationOptions(service, SAMPLING, stream=True)
    turn = await ChatTurn.prepare(context, options, prompt, ReplyFormat(service, prompt, None))
    return EventStream(turn.run(render), lambda error: b'{"failed": %d}' % error.status)


def other_api(service):
    router = APIRouter()
    router.add_api_route("/answers/{name}", lambda name: {"name": name})
    return Api(
        endpoints=[Endpoint("/ask", Question, ask)],
        router=router,
        key_headers=[KeyHeader("X-Key"), BEARER],
        error_body=lambda error: {"failed": error.status},
    )


@pytest.fixture
def fetch(service, monkeypatch):
    """Gives the status of a request, and the JSON on each line of its response."""
    monkeypatch.setattr("octavo.server.app.APIS", [*APIS, other_api])
    app = build_app(service, None, HttpOptions(api_key=["k"], root_path="/llm"))

    async def run(path, body, headers, method="POST"):
        scope = {"type": "http", "method": method, "path": path, "query_string": b""}
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
        await app(scope | {"headers": Headers(headers).raw}, received.get, sent.put)
        start, *rest = (sent.get_nowait() for _ in range(sent.qsize()))
        lines = b"".join(message["body"] for message in rest).splitlines()
        return start["status"], list(map(json.loads, lines))

    return lambda *request: asyncio.run(run(*request))


@pytest.mark.parametrize("call", [False, True])
def test_chat_events_say_what_a_chat_completion_says(fetch, call):
    bearer = {"Authorization": "Bearer k"}
    _, (*events, finish) = fetch("/ask", {"text": "Hi", "call": call}, bearer)
    body = SAMPLING | {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS}
    body |= {"tool_choice": "required" if call else "none", "parallel_tool_calls": False}
    _, (completion,) = fetch("/v1/chat/completions", body, bearer)
    (choice,) = completion["choices"]
    assert (finish["type"], finish["reason"]) == ("Finish", choice["finish_reason"])
    assert finish["tokens"] == completion["usage"]["completion_tokens"]
    if call:
        (expected,) = choice["message"]["tool_calls"]
        assert [event["name"] for event in events if event["id"]] == ["now"]
        assert "".join(event["arguments"] for event in events) == expected["function"]["arguments"]
    else:
        assert "".join(event["text"] for event in events) == choice["message"]["content"]


@pytest.mark.parametrize("path", ["/ask", "/llm/ask"])
@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (({"text": 1}, KEY), 400),
        (({}, {"X-Key": "wrong"}), 401),
        (({}, KEY | {"Origin": "https://other.example"}), 403),
        (({"text": "Hi", "model": "gpt"}, KEY), 404),
        (({}, KEY, "GET"), 405),
    ],
)
def test_an_error_has_the_shape_of_the_api_that_was_called(fetch, path, request_, status):
    assert fetch(path, *request_) == (status, [{"failed": status}])


def test_so_has_an_error_that_ends_a_stream(fetch, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: 1 / 0 if self.busy else step(self))
    assert fetch("/ask", {"text": "Hi"}, KEY) == (200, [{"failed": 500}])


def test_each_api_reads_the_key_from_its_own_headers(fetch):
    assert fetch("/ask", {}, {"X-Key": "wrong", "Authorization": "Bearer k"})[0] == 400
    assert fetch("/answers/one", {}, KEY, "GET") == (200, [{"name": "one"}])
    assert fetch("/answers/one", {}, {}, "GET") == (401, [{"failed": 401}])
    for path in "/v1/completions", "/metrics", "/unknown":
        status, (body,) = fetch(path, {}, KEY)
        assert (status, body["error"]["type"]) == (401, "authentication_error")
