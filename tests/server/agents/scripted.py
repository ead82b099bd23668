"""The real server and engine in this process, with a model that says what a test dictates."""

import json
import socket
import threading
from collections import deque
from contextlib import contextmanager

import anthropic
import openai
import uvicorn
from msgspec.structs import replace

from octavo.server.app import build_app
from octavo.server.metrics import Metrics
from octavo.server.options import ApiOptions, HttpOptions
from octavo.server.service import Service
from tests.server.running import KEY, Server
from tests.waiting import wait_until

TEMPLATE = """\
{% if tools %}<|im_start|>tools
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}Call one with <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{% if message.role == "tool" %}<tool_response>{{ message.content }}</tool_response>
{%- else %}{{ message.content }}{% endif %}
{% for call in message.tool_calls %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "東京"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def call(name, /, **arguments):
    text = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{text}\n</tool_call>"


def in_order(text, *pieces):
    for piece in pieces:
        _, found, text = text.partition(piece)
        if not found:
            return False
    return True


def events_of(response):
    """The events of a stream, each of which is checked to be named by its type."""
    events = []
    for frame in response.data.decode().removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


class ScriptedServer(Server):
    """Each request takes the next of `replies`, if there is one, and adds its text to `prompts`."""

    def __init__(self, llm, **options):
        self.llm, self.replies, self.prompts = llm, deque(), []
        self.running = threading.Event()
        """While this is clear, the engine stands still before a dictated token."""
        self.running.set()
        options = ApiOptions(chat_template=TEMPLATE, **options)
        self.service = Service(llm, "tiny", options, capacity=8)
        http = HttpOptions(api_key=[KEY, "other"])
        self._app = build_app(self.service, Metrics(self.service), http)
        self._run, llm.streams.run = llm.streams.run, self._run_dictated

    def say(self, *replies):
        self.replies = deque(replies)
        self.prompts.clear()

    def _run_dictated(self, batch, arrival):
        (prepared,) = batch
        self.prompts.append(prepared.prompt)
        if self.replies:
            tokenizer = self.llm.requests.tokenizer
            tokens = [*tokenizer.encode(self.replies.popleft(), False), tokenizer.hf.eos_token_id]

            def dictate(written, logits):
                self.running.wait(600)
                logits[tokens[min(len(written), len(tokens) - 1)]] += 1000
                return logits

            request = prepared.request
            request = replace(request, sampling=replace(request.sampling, processors=[dictate]))
            batch = [type(prepared)(**vars(prepared) | {"request": request})]
        return self._run(batch, arrival)

    @contextmanager
    def listening(self):
        """Serve on a free port of the calling thread's loopback interface."""
        server = uvicorn.Server(uvicorn.Config(self._app, lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                wait_until(lambda: server.started)
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                self.running.set()
                server.should_exit = server.force_exit = True
                thread.join()

    def connect(self, url):
        """Make clients that check each answer against their own types."""
        self.url = url
        strict = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
        self.client = openai.OpenAI(base_url=f"{url}/v1", **strict)
        self.anthropic = anthropic.Anthropic(base_url=url, timeout=60, **strict)
