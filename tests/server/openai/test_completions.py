import json
from itertools import accumulate

import pytest
import torch

from tests import tiny

# The client marks this whole API as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "The quick brown fox jumps over the lazy dog"
LONG = list(range(1000, 1040))


def complete(client, prompt=TEXT, extra=None, **fields):
    fields = {"temperature": 0, "max_tokens": 6} | fields
    return client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **fields)


def joined(chunks):
    """Text, finish reason and logprobs by index, from a stream or from a whole response."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        seen = choices.setdefault(choice.index, {"text": "", "finish_reason": None})
        assert seen["finish_reason"] is None
        seen.update(text=seen["text"] + choice.text, finish_reason=choice.finish_reason)
        for name, values in choice.logprobs or ():
            seen.setdefault(name, []).extend(values)
    return choices


def test_greedy_text_is_transformers(client, reference, tokenizer):
    prompt = tokenizer.encode(TEXT)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
    text = tokenizer.decode(expected[0, len(prompt) :])
    for form, count in [(TEXT, 1), (prompt, 1), ([TEXT] * 2, 2), ([prompt] * 3, 3)]:
        response = complete(client, form)
        assert [(c.index, c.text, c.finish_reason) for c in response.choices] == [
            (index, text, "length") for index in range(count)
        ]
        assert response.usage.prompt_tokens == count * len(prompt)
        assert response.usage.total_tokens == count * (len(prompt) + 6)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
@pytest.mark.parametrize("top", [0, 3])
def test_echo_scores_as_transformers_does(client, reference, tokenizer, max_tokens, top):
    prompts = [LONG, [*LONG[:20], 7000, 8000], [500]]
    extra = {"return_token_ids": True}
    response = complete(client, prompts, extra, echo=True, logprobs=top, max_tokens=max_tokens)
    assert response.usage.completion_tokens == 3 * max_tokens
    for prompt, choice in zip(prompts, response.choices, strict=True):
        tokens, scores = prompt + choice.token_ids, choice.logprobs
        assert len(tokens) == len(scores.tokens) == len(prompt) + max_tokens
        assert choice.text == tokenizer.decode(tokens) == "".join(scores.tokens)
        assert scores.text_offset == [0, *accumulate(map(len, scores.tokens[:-1]))]
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        expected = tiny.reference_logprobs(reference, tokens)
        for i, row in enumerate(expected[:-1], 1):
            assert scores.top_logprobs[i][scores.tokens[i]] == scores.token_logprobs[i]
            assert scores.token_logprobs[i] == pytest.approx(row[tokens[i]].item(), abs=2e-3)
            kept = row[list({tokens[i], *row.topk(top).indices.tolist()})].tolist()
            assert sorted(scores.top_logprobs[i].values()) == pytest.approx(sorted(kept), abs=2e-3)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 2},
        {"logprobs": 1, "echo": True, "n": 3, "temperature": 1, "seed": 5},
        {"logprobs": 1, "echo": True, "max_tokens": 0},
        {"echo": True, "max_tokens": 0},
    ],
)
def test_a_stream_joins_into_the_whole_response(client, fields):
    prompts = [LONG, [600, 700]]
    whole = joined([complete(client, prompts, **fields)])
    assert sorted(whole) == list(range(2 * fields.get("n", 1)))
    assert joined(complete(client, prompts, stream=True, **fields)) == whole


def test_sample_i_has_seed_plus_i(client):
    several = complete(client, [TEXT, "Hello"], n=2, temperature=1, seed=3)
    assert (
        several.choices[3].text == complete(client, "Hello", temperature=1, seed=4).choices[0].text
    )


def test_the_end_of_sequence_is_scored_too(client):
    (choice,) = complete(client, LONG, echo=True, logprobs=1, logit_bias={"2": 100}).choices
    assert choice.finish_reason == "stop"
    assert choice.logprobs.tokens[len(LONG) :] == ["<|im_end|>"]


def test_parts_of_a_character_keep_their_bytes(client):
    (choice,) = complete(client, "a🦙b", echo=True, logprobs=0, max_tokens=0).choices
    first, *parts, last = choice.logprobs.tokens
    assert "".join(part.removeprefix("bytes:") for part in parts) == r"\xf0\x9f\xa6\x99"
    assert (first, last, choice.logprobs.text_offset[-1]) == ("a", "b", 2)


def test_a_stop_string_ends_the_text(client):
    text = complete(client).choices[0].text
    stop = text[9:14]
    (choice,) = complete(client, stop=[stop, "never"]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert choice.stop_reason == stop


def test_sampling_options_are_extra_fields(client):
    extra = {"allowed_token_ids": [2], "ignore_eos": True, "skip_special_tokens": False}
    assert complete(client, extra=extra | {"unheard_of": 1}).choices[0].text == "<|im_end|>" * 6
    assert complete(client, max_tokens=None, stop=None).usage.completion_tokens == 16
    assert complete(client, max_tokens=2.0, temperature="0").usage.completion_tokens == 2


def test_cached_tokens_depend_on_the_salt(client):
    def cached(salt):
        usage = complete(client, LONG, {"cache_salt": salt}).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]


def test_events_are_framed_as_load_generators_need(server):
    body = {"prompt": TEXT, "max_tokens": 3, "temperature": 0, "stream": True}
    response = server.fetch("/v1/completions", body | {"stream_options": {"include_usage": True}})
    *events, done, rest = response.data.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    *chunks, last = (json.loads(event.removeprefix(b"data: ")) for event in events)
    assert all(chunk["usage"] is None and len(chunk["choices"]) == 1 for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)


def test_continuous_usage(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = complete(client, stream=True, logprobs=0, stream_options=options)
    counts = accumulate(len(chunk.choices[0].logprobs.tokens) for chunk in chunks)
    assert [chunk.usage.completion_tokens for chunk in chunks] == list(counts)
    assert last.usage.completion_tokens == 6


def test_prompt_logprobs_beside_echo(client):
    (choice,) = complete(client, LONG, {"prompt_logprobs": 4}, echo=True, logprobs=1).choices
    assert choice.prompt_logprobs[0] is None
    assert choice.prompt_logprobs[5][str(LONG[5])]["logprob"] == choice.logprobs.token_logprobs[5]
    assert (len(choice.prompt_logprobs[5]), len(choice.logprobs.top_logprobs[5])) == (5, 2)
