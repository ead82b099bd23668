"""Routes on an engine in this process, where a test can watch and break both."""

import asyncio
import json
import threading

import msgspec
import pytest

from octavo.engine.engine import Engine
from octavo.server.context import RequestContext
from octavo.server.errors import ApiError
from octavo.server.openai.routes import ENDPOINTS
from octavo.server.options import ApiOptions
from octavo.server.service import Service
from octavo.server.threads import ThreadPool


def ask(service, path, tenant=0, **fields):
    async def run():
        (endpoint,) = (each for each in ENDPOINTS if each.path == path)
        with RequestContext(service, tenant) as context:
            answer = await endpoint(context, fields)
            if isinstance(answer, dict):
                return [msgspec.json.encode(answer)]
            return [event.removeprefix(b"data: ") async for event in answer.events][:-1]

    return list(map(json.loads, asyncio.run(run())))


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_echo_is_not_spelled_on_the_event_loop(service, monkeypatch, stream):
    tokenizer, threads = service.llm.requests.tokenizer, []
    spell = tokenizer.token_bytes
    monkeypatch.setattr(
        tokenizer, "token_bytes", lambda t: threads.append(threading.current_thread()) or spell(t)
    )
    fields = {"echo": True, "logprobs": 20, "n": 2, "max_tokens": 1, "stream": stream}
    events = ask(service, "/v1/completions", prompt=[5] * 100, **fields)
    assert [len(c["logprobs"]["tokens"]) for e in events for c in e["choices"]] == [101, 101]
    assert threads.count(threading.current_thread()) < 100 < len(threads)


def test_usage_counts_every_sample_that_best_of_generates(service):
    ending = list(range(0, 49152, 4))  # So that the samples differ in length.
    fields = {"prompt": ["Hi", "Ho"], "seed": 1, "stop_token_ids": ending, "return_token_ids": True}
    (every,) = ask(service, "/v1/completions", n=4, **fields)
    (best,) = ask(service, "/v1/completions", n=2, best_of=4, **fields)
    lengths = [len(choice["token_ids"]) for choice in every["choices"]]
    assert len(best["choices"]) == 4 and len(set(lengths)) > 1
    assert best["usage"]["completion_tokens"] == sum(lengths)


def test_a_failed_step_is_not_blamed_on_a_constraint(service, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: 1 / 0 if self.busy else step(self))
    with pytest.raises(Exception, match="ZeroDivisionError") as raised:
        ask(service, "/v1/completions", prompt="Hi", allowed_token_ids=[5])
    assert ApiError.of(raised.value).status == 500


def test_tokenize_gives_the_prompt_of_a_chat(service, monkeypatch):
    hf = service.llm.requests.tokenizer.hf
    variables = "{{ reasoning_effort }}{{ documents }}"
    monkeypatch.setattr(hf, "chat_template", hf.chat_template + variables)
    fields = {
        "reasoning_effort": "low",
        "documents": [{"text": "Owls"}],
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "f"}}],
    }
    (chat,) = ask(service, "/v1/chat/completions", max_tokens=1, return_token_ids=True, **fields)
    assert ask(service, "/tokenize", **fields)[0]["tokens"] == chat["prompt_token_ids"]
    assert hf.decode(chat["prompt_token_ids"]).endswith("low[{'text': 'Owls'}]")


def test_a_long_list_of_tokens_reads_like_a_short_one(service, tokenizer):
    text = "née , 東京<|im_end|>"
    (answer,) = ask(service, "/detokenize", tokens=tokenizer.encode(text) * 4000)
    assert answer["prompt"] == text * 4000


def test_a_long_text_has_the_tokens_of_the_whole(service, tokenizer, monkeypatch):
    monkeypatch.setattr("octavo.frontend.tokenization.long_texts.PIECE", 4096)
    text = "".join(f"née {number}, " for number in range(1500))
    tokens = tokenizer.encode(text)
    (answer,) = ask(service, "/tokenize", prompt=text, return_token_strs=True)
    assert (answer["tokens"], answer["count"]) == (tokens, len(tokens))
    assert answer["token_strs"] == tokenizer.convert_ids_to_tokens(tokens)
    fields = {"truncate_prompt_tokens": 9, "return_token_ids": True, "max_tokens": 1}
    (answer,) = ask(service, "/v1/completions", prompt=text, **fields)
    assert answer["choices"][0]["prompt_token_ids"] == tokens[-9:]


def test_tenants_share_no_compiled_grammar(service, monkeypatch):
    tried = []
    monkeypatch.setattr("octavo.frontend.grammars.trial.survives", lambda *a: not tried.append(a))
    for tenant, compiled in (1, 1), (2, 2), (1, 2):
        fields = {"prompt": "Hi", "guided_choice": ["secret"]}
        (answer,) = ask(service, "/v1/completions", tenant, **fields)
        assert (answer["choices"][0]["text"], len(tried)) == ("secret", compiled)


def test_long_work_takes_turns_in_its_pool(monkeypatch):
    async def both():
        return await asyncio.gather(pool.collect(work("ab")), pool.collect(work("xy")))

    def work(steps):
        for step in steps:
            yield order.append(step) or step

    monkeypatch.setattr("octavo.server.threads._TIME_SLICE_SECONDS", -1)
    pool, order = ThreadPool(1), []
    assert asyncio.run(both()) == [["a", "b"], ["x", "y"]]
    assert order == ["a", "x", "b", "y"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "Hi", "logprobs": 0}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "logprobs": 1}),
    ],
)
def test_the_server_can_name_tokens_by_id_and_force_usage(service, path, fields):
    options = ApiOptions(return_tokens_as_token_ids=True, enable_force_include_usage=True)
    service, fields = Service(service.llm, "tiny", options, capacity=8), fields | {"max_tokens": 1}
    assert "token_id:" in str(ask(service, path, **fields))
    assert "token_id:" not in str(ask(service, path, return_tokens_as_token_ids=False, **fields))
    *_, text, last = ask(service, path, stream=True, **fields)
    assert text["usage"] == last["usage"] and last["usage"]["completion_tokens"] == 1
    assert text["choices"] and not last["choices"]
