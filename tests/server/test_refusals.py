import json

import hypothesis
import openai
import pytest
import schemathesis

from tests.server.running import KEY

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}


def error_of(response, status):
    assert response.status == status, response.data
    error = json.loads(response.data)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        *((COMPLETIONS, "prompt", bad) for bad in [None, "", [], [[]], [1, "a"], [-1], [49152], 1]),
        (COMPLETIONS, "prompt", ["a"] * 17),
        (COMPLETIONS, "prompt", [5] * 32768),
        (COMPLETIONS, "max_tokens", 0),
        (COMPLETIONS, "max_tokens", 32768),
        (COMPLETIONS, "max_tokens", 2.5),
        (COMPLETIONS, "temperature", "NaN"),
        (COMPLETIONS, "n", 9),
        (COMPLETIONS, "temperature", -1),
        (COMPLETIONS, "logprobs", 21),
        (COMPLETIONS, "logit_bias", {"x": 1}),
        (COMPLETIONS, "logit_bias", {"49152": 1}),
        (COMPLETIONS, "stop", ["a"] * 65),
        (COMPLETIONS, "stop", [""]),
        (COMPLETIONS, "bad_words", ["a" * 1024] * 65),
        (COMPLETIONS, "stream_options", {"include_usage": True}),
        (COMPLETIONS, "suffix", "end"),
        (COMPLETIONS, "logits_processors", ["some.function"]),
        (CHAT, "messages", []),
        (CHAT, "messages", [{"content": "no role"}]),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "file"}]}]),
        (CHAT, "max_completion_tokens", 32768),
        (CHAT, "top_logprobs", 1),
        (CHAT, "modalities", ["audio"]),
        (CHAT, "chat_template", "{{ 1 }}"),
        (CHAT, "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
        ("/tokenize", "chat_template", "{{ 1 }}"),
        ("/tokenize", "prompt", None),
        ("/detokenize", "tokens", [49152]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_named(server, path, field, value):
    assert error_of(server.fetch(path, VALID[path] | {field: value}), 400)["param"] == field


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[]", "object"),
        (b'{"prompt": "\xe9"}', "UTF-8"),
        (rb'{"prompt": "\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
        (b'{"x": "\\\\", "prompt": [' + b"[]," * 530_000 + b"[]]}", "over 524288"),
        (b'{"prompt": [' + b'"",' * 530_000 + b'""]}', "over 524288"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_body(server, body, cause):
    assert cause in error_of(server.fetch(COMPLETIONS, body), 400)["message"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (COMPLETIONS, {"prompt": [5] * 32768}),
        (COMPLETIONS, {"prompt": "Hi " * 600_000}),
        (COMPLETIONS, {"prompt": "a" * 600_000}),
        (COMPLETIONS, {"max_tokens": 32768}),
        (CHAT, {"messages": [{"role": "user", "content": "1" * 33_000}], "stream": True}),
        (CHAT, {"max_completion_tokens": 32768}),
    ],
    ids=lambda value: str(value)[:24],
)
def test_too_long_a_prompt_is_told_as_frameworks_expect(server, path, fields):
    error = error_of(server.fetch(path, VALID[path] | fields), 400)
    assert error["code"] == "context_length_exceeded"
    assert "This model's maximum context length is 32768 tokens" in error["message"]


def test_the_training_routes_are_off_unless_asked_for(server):
    assert {server.fetch(path, {}).status for path in ("/pause", "/update_weights")} == {404}


def test_brackets_and_quotes_in_a_string_are_only_text(server):
    server.json("/tokenize", VALID["/tokenize"] | {"user": '"[' * 600_000})


def test_a_body_as_editors_save_it(server):
    body = '\ufeff{\r\n"prompt": "Hi"\r\n}\r\n'.encode()
    assert server.json("/tokenize", body) == server.json("/tokenize", VALID["/tokenize"])


def test_a_large_body_is_refused_with_or_without_a_length(server):
    for body in b" " * 2_000_001, iter([b" " * 1_000_001] * 2):
        assert "max_body_bytes" in error_of(server.fetch(COMPLETIONS, body), 413)["message"]


def test_a_small_body_cannot_ask_for_a_huge_response(server):
    body = {"prompt": [[5] * 30000] * 2, "n": 8, "echo": True, "logprobs": 20}
    assert "max_request_tokens" in error_of(server.fetch(COMPLETIONS, body), 400)["message"]


@pytest.mark.parametrize("fields", [{"guided_regex": "a"}, {"min_tokens": 1}])
def test_constraints_that_leave_no_token_are_the_requests_fault(server, fields):
    body = VALID[COMPLETIONS] | fields | {"allowed_token_ids": [2]}  # The end of sequence.
    assert error_of(server.fetch(COMPLETIONS, body), 400)["param"] == "allowed_token_ids"


def test_unknown_models_and_routes(server, client):
    with pytest.raises(openai.NotFoundError, match="use 'tiny'"):
        client.chat.completions.create(model="gpt", **VALID[CHAT])
    error_of(server.fetch("/tokenizer_info"), 404)
    error_of(server.fetch(COMPLETIONS), 405)


def test_the_key_guards_all_but_health(server):
    paths = server.json("/openapi.json")["paths"].keys() - {"/health", "/ready"}
    assert VALID.keys() < paths
    for path in [*paths, "/openapi.json", "/llm/metrics", "/unknown"]:
        for header in "", "Bearer ", f"Bearer {KEY}s", f"Basic {KEY}", "Bearer é":
            response = server.fetch(path, VALID.get(path), {"Authorization": header})
            assert response.status == 401
            assert json.loads(response.data)["error"]["type"] == "authentication_error"
    assert server.fetch("/health", headers={}).status == 200
    assert server.fetch("/ready", headers={}).status == 200
    assert server.fetch("/llm/health", headers={}).status == 200
    assert server.fetch("/llm/version", headers={"Authorization": "bearer other"}).status == 200


def test_only_allowed_origins_pass_a_preflight(server):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        response = server.fetch(CHAT, headers=headers, method="OPTIONS")
        return response.getheader("Access-Control-Allow-Origin")

    assert allowed("https://app.example") == "https://app.example"
    assert allowed("https://other.example") is None


@pytest.mark.parametrize("path", VALID)
def test_schemathesis_finds_no_server_error(server, path):
    schema = schemathesis.openapi.from_dict(server.json("/openapi.json"))
    operation = schema[path]["POST"]
    modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]
    statuses = set()

    @hypothesis.settings(max_examples=25, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(hypothesis.strategies.one_of(modes))
    def check(case):
        if isinstance(case.body, dict):  # Or most would end at the model's name, or run for long.
            case.body = VALID[path] | case.body | {"model": "tiny", "max_tokens": 2}
            case.body.pop("max_completion_tokens", None)
        response = case.call(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"})
        statuses.add(response.status_code)
        assert response.status_code < 500
        assert b'data: {"error"' not in response.content

    check()
    assert 400 in statuses
