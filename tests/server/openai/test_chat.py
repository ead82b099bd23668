import pytest

from tests import tiny

MESSAGES = [{"role": "user", "content": "Name a colour."}]


def chat(client, messages=MESSAGES, **fields):
    fields = {"temperature": 0, "max_completion_tokens": 5} | fields
    return client.chat.completions.create(model="alias", messages=messages, **fields)


def test_logprobs_are_transformers(client, reference, tokenizer):
    response = chat(client, logprobs=True, top_logprobs=2, extra_body={"return_token_ids": True})
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    assert (response.prompt_token_ids, response.model) == (prompt, "alias")
    (choice,) = response.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "length")
    rows = tiny.reference_logprobs(reference, prompt + choice.token_ids)[len(prompt) - 1 : -1]
    for item, row in zip(choice.logprobs.content, rows, strict=True):
        values, tokens = row.topk(2)
        assert [top.logprob for top in item.top_logprobs] == pytest.approx(
            values.tolist(), abs=2e-3
        )
        assert (item.token, item.logprob) == (
            tokenizer.decode(tokens[0]),
            item.top_logprobs[0].logprob,
        )
    spelled = b"".join(bytes(item.bytes) for item in choice.logprobs.content)
    assert spelled.decode() == choice.message.content


def test_bytes_are_those_of_a_fragment(client, tokenizer):
    token = tokenizer.convert_tokens_to_ids("ð")
    response = chat(client, logprobs=True, logit_bias={str(token): 100})
    item = response.choices[0].logprobs.content[0]
    assert (item.token, item.bytes, item.top_logprobs) == (r"bytes:\xf0", [0xF0], [])


def test_the_clients_stream_helper_builds_the_whole_response(client):
    fields = {"n": 4, "temperature": 1, "seed": 1, "logprobs": True, "top_logprobs": 1}
    fields |= {"stop": ["e"], "max_completion_tokens": 50}
    with client.chat.completions.stream(model="tiny", messages=MESSAGES, **fields) as stream:
        streamed = stream.get_final_completion()

    def summary(response):
        return [(c.message.role, c.message.content, c.logprobs.content) for c in response.choices]

    assert summary(streamed) == summary(chat(client, **fields))


def test_the_role_comes_once(client):
    first, *others = (chunk.choices[0].delta for chunk in chat(client, stream=True))
    assert (first.role, first.content) == ("assistant", "")
    assert not any(delta.role for delta in others)


def test_content_may_come_in_parts(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name a colour."}]}]
    assert chat(client, parts).choices == chat(client).choices


def test_a_developer_is_the_system_to_older_templates(server):
    def tokens(role):
        return server.json("/tokenize", {"messages": [{"role": role, "content": "Be brief."}]})

    assert tokens("developer") == tokens("system") != tokens("user")


def test_without_a_limit_it_takes_more_than_sixteen_tokens(client):
    response = chat(client, max_completion_tokens=None, stop=" ", extra_body={"min_tokens": 20})
    assert response.usage.completion_tokens > 20


def test_tokenize_and_back(server, tokenizer):
    text = "Grüße, 世界 ."
    tokens = server.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert tokens == tokenizer.encode(text)
    assert server.json("/detokenize", {"tokens": tokens}) == {"prompt": text}
    begun = [*MESSAGES, {"role": "assistant", "content": "It is"}]
    reply = server.json("/tokenize", {"messages": begun, "continue_final_message": True})
    assert tokenizer.decode(reply["tokens"]).endswith("<|im_start|>assistant\nIt is")
