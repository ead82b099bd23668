"""/score, /rerank and /classify. test_classifiers.py checks the offline answers that they equal."""

import asyncio
import base64
import json

import numpy as np
import pytest
import torch

from octavo import LLM, AsyncLLM, PoolingParams
from octavo.core.validation import InvalidValue
from octavo.server.options import ApiOptions
from octavo.server.service import Service
from tests import tiny
from tests.models.test_classifiers import DOCUMENTS, LABELS, PAIR_TEMPLATE, QUERY, save
from tests.server.openai.test_generation import ask
from tests.server.running import Server

TEXTS = DOCUMENTS[2::-1]


def post(service, path, **fields):
    (answer,) = ask(service, path, **fields)
    return answer


def scores(answer):
    return [each["score"] for each in answer["data"]]


@pytest.fixture(scope="module")
def reranker():
    with AsyncLLM(tiny.RERANKER) as llm:
        yield Service(llm, "tiny", ApiOptions(max_prompts=4), capacity=8)


@pytest.mark.extended
def test_every_path_over_http(tmp_path):
    from sentence_transformers import CrossEncoder

    expected = CrossEncoder(tiny.RERANKER).rank(QUERY, TEXTS)
    with Server(tmp_path / "log", tiny.RERANKER) as server:
        for path in "/rerank", "/v1/rerank", "/v2/rerank":
            results = server.json(path, {"query": QUERY, "documents": TEXTS})["results"]
            assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
            assert [each["relevance_score"] for each in results] == pytest.approx(
                [each["score"] for each in expected], abs=1e-3
            )
        for path in "/score", "/v1/score":
            answer = server.json(path, {"text_1": QUERY, "text_2": TEXTS[2]})
            assert scores(answer) == [results[0]["relevance_score"]]
        assert server.json("/classify", {"input": "a"})["data"][0]["num_classes"] == 1
        assert "/v2/rerank" in json.loads(server.fetch("/openapi.json").data)["paths"]


def test_each_spelling_of_a_score_and_its_ranking(reranker):
    answer = post(reranker, "/score", queries=QUERY, documents=TEXTS)
    assert [(each["index"], each["object"]) for each in answer["data"]][2] == (2, "score")
    pairs = reranker.llm.requests.tokenizer.original()([QUERY] * 3, TEXTS).input_ids
    assert answer["usage"]["total_tokens"] == sum(map(len, pairs))
    for first, second in ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"):
        assert (
            post(reranker, "/score", **{first: [QUERY] * 3, second: TEXTS})["data"]
            == answer["data"]
        )

    best = {"index": 2, "relevance_score": max(scores(answer))}
    fields = {"query": QUERY, "documents": [*TEXTS[:2], {"text": TEXTS[2]}], "top_n": 1}
    assert post(reranker, "/rerank", **fields)["results"] == [
        best | {"document": {"text": TEXTS[2]}}
    ]
    assert post(reranker, "/rerank", return_documents=False, **fields)["results"] == [best]


@pytest.mark.parametrize(
    ("path", "fields", "blamed"),
    [
        ("/score", {"text_1": "a"}, "documents"),
        ("/score", {"text_1": "a", "queries": "a", "items": "b"}, "queries"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1"),
        ("/score", {"text_1": "a", "text_2": "long " * 600}, "text_2"),
        ("/score", {"text_1": "a", "text_2": {"content": []}}, "text_2"),
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a", "documents": ["b"] * 5}, "documents"),
        ("/rerank", {"query": "a", "documents": [{"text": "b", "image": "c"}]}, "documents"),
        ("/rerank", {"query": "a", "documents": "b", "instruction": "c"}, "instruction"),
        ("/rerank", {"query": "a", "documents": "b", "priority": 1}, "priority"),
        ("/classify", {}, "input"),
        ("/pooling", {"input": "a", "task": "token_classify"}, "task"),
        ("/pooling", {"input": "a", "dimensions": 1}, "dimensions"),
        ("/v1/embeddings", {"input": "a"}, "model"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_requests(reranker, path, fields, blamed):
    with pytest.raises(InvalidValue) as refusal:
        ask(reranker, path, **fields)
    assert refusal.value.field == blamed


def test_a_model_that_generates_neither_scores_nor_classifies(service):
    with pytest.raises(InvalidValue, match="this model generates"):
        ask(service, "/rerank", query="a", documents="b")
    with pytest.raises(InvalidValue, match="has no labels"):
        ask(service, "/classify", input="a")


@pytest.mark.parametrize("labels", [LABELS, {"num_labels": 1}], ids=["classify", "score"])
def test_a_decoder_reads_messages_and_pairs_through_the_servers_template(tmp_path, labels):
    model, tokenizer = save(tmp_path, "llama", **labels)
    text = "<s>query: a</s><s>document: b</s>Does it match?"
    with torch.no_grad():
        (logits,) = model(**tokenizer(text, add_special_tokens=False, return_tensors="pt")).logits
    with AsyncLLM(str(tmp_path), dtype="float32") as llm:
        service = Service(llm, "tiny", ApiOptions(chat_template=PAIR_TEMPLATE), capacity=8)
        if labels is not LABELS:
            answer = post(service, "/score", queries="a", items="b", use_activation=False)
            assert scores(answer) == pytest.approx(logits.tolist(), abs=1e-3)
            with pytest.raises(InvalidValue, match="cannot set chat_template"):
                post(
                    service,
                    "/score",
                    queries="a",
                    items="b",
                    chat_template_kwargs={"chat_template": "{{ 1 }}"},
                )
            return
        (plain,) = post(service, "/classify", input=text, add_special_tokens=False)["data"]
        assert plain["probs"] == pytest.approx(logits.softmax(0).tolist(), abs=1e-3)
        assert plain["label"] == LABELS["id2label"][logits.argmax().item()]
        (pooled,) = post(service, "/pooling", input=text, add_special_tokens=False)["data"]
        assert pooled == {"object": "pooling", "index": 0, "data": plain["probs"]}
        messages = [{"role": "user", "content": "a"}]
        (chat,) = post(service, "/classify", messages=messages)["data"]
        text = "<s>user: a</s>Does it match?"
        assert [chat] == post(service, "/classify", input=text, add_special_tokens=False)["data"]


def test_the_other_fields_of_an_embedding():
    def vector(input, **fields):
        return post(service, "/v1/embeddings", input=input, **fields)["data"][0]["embedding"]

    with AsyncLLM(tiny.MINILM) as llm:
        service = Service(llm, "tiny", ApiOptions(), capacity=8)
        expected = vector("b c")
        assert post(service, "/pooling", input="b c", task="embed")["data"][0]["data"] == expected
        assert vector("a b c", truncate_prompt_tokens=4, truncation_side="left") == expected
        packed = vector("b c", encoding_format="base64", embed_dtype="float16", endianness="big")
        assert np.array_equal(np.frombuffer(base64.b64decode(packed), ">f2"), np.float16(expected))
        raw = asyncio.run(llm.embed("b c", PoolingParams(normalize=False))).outputs.embedding
        assert vector("b c", use_activation=False) == raw != expected
        answer = post(service, "/score", queries="b c", documents=["b c", "owl"])
        assert scores(answer) == pytest.approx([1, np.dot(expected, vector("owl"))], abs=1e-6)


def test_encode_gives_a_classifiers_numbers_as_a_tensor(tmp_path):
    model, tokenizer = save(tmp_path, "llama", **LABELS)
    with torch.no_grad():
        (logits,) = model(**tokenizer("a b", return_tensors="pt")).logits
    with LLM(str(tmp_path), dtype="float32") as llm:
        (raw,) = llm.encode("a b", PoolingParams(use_activation=False), pooling_task="classify")
        torch.testing.assert_close(raw.outputs.data, logits, atol=1e-3, rtol=0)
        assert llm.encode("a b")[0].outputs != raw.outputs
        with pytest.raises(InvalidValue, match="'classify'; leave pooling_task out"):
            llm.encode("a b", pooling_task="token_embed")
