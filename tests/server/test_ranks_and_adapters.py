"""One server with two ranks, adapters and speculation; and one with two replicas."""

import json
import re

import openai
import pytest
import torch

from tests import tiny
from tests.executor.test_processes import gone, ranks_of
from tests.frontend.inputs.test_lora import save_adapter
from tests.server.running import Server

pytestmark = [
    pytest.mark.extended,
    pytest.mark.filterwarnings("ignore:::peft", "ignore::DeprecationWarning"),
]

TOKENS = list(range(100, 140))


@pytest.fixture(scope="module")
def adapter(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return save_adapter(folder, reference, target_modules=["q_proj", "down_proj"])[0], str(folder)


@pytest.fixture(scope="module")
def server(talker, adapter, tmp_path_factory):
    flags = (
        f"--dtype float32 --served-model-name tiny --tensor-parallel-size 2 --enable-lora "
        f"--lora-modules tuned={adapter[1]} --enable-lora-routes --distributed-timeout-seconds 8 "
        f'--speculative-config {{"method":"ngram"}}'
    )
    with Server(tmp_path_factory.mktemp("server") / "log", talker, *flags.split()) as running:
        yield running


def assert_scores_as(client, name, model):
    (choice,) = client.completions.create(
        model=name, prompt=TOKENS, echo=True, max_tokens=0, logprobs=0
    ).choices
    expected = tiny.reference_logprobs(model, TOKENS)[range(39), TOKENS[1:]]
    assert (torch.tensor(choice.logprobs.token_logprobs[1:]) - expected).abs().max() < 2e-3


def test_echo_scores_with_the_model_or_adapter_that_is_named(client, reference, adapter):
    assert [(m.id, m.parent) for m in client.models.list()] == [("tiny", None), ("tuned", "tiny")]
    assert_scores_as(client, "tiny", reference)
    assert_scores_as(client, "tuned", adapter[0])


def test_adapters_come_and_go(server, client, adapter, tmp_path):
    def status(route, **body):
        return server.fetch(f"/v1/{route}_lora_adapter", body).status

    assert status("load", lora_name="new", lora_path=str(tmp_path)) == 400
    assert status("load", lora_name="tiny", lora_path=adapter[1]) == 400
    assert status("load", lora_name="new", lora_path=adapter[1]) == 200
    assert_scores_as(client, "new", adapter[0])
    assert [status("unload", lora_name="new") for _ in range(2)] == [200, 404]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="new", prompt="a")


def test_beams_and_best_of(client, reference):
    ask = {"model": "tiny", "prompt": TOKENS, "max_tokens": 5, "n": 3}
    extra = {"use_beam_search": True, "length_penalty": 0.5, "return_token_ids": True}
    beams = client.completions.create(**ask, extra_body=extra).choices
    expected = reference.generate(
        torch.tensor([TOKENS]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=5,
        length_penalty=0.5,
    )
    assert [beam.token_ids for beam in beams] == expected[:, 40:].tolist()
    assert len(client.completions.create(**ask, best_of=5).choices) == 3
    with pytest.raises(openai.BadRequestError, match="best_of"):
        client.completions.create(**ask, best_of=5, stream=True)


def test_acceptance_is_in_the_metrics(server, client):
    """Every draft is right here. How many there are depends on the clock."""
    names = [f"spec_decode_num_{kind}_tokens_total" for kind in ("draft", "accepted")]
    before = list(map(server.metric, names))
    only = {"allowed_token_ids": [9]}
    client.completions.create(model="tiny", prompt=[9, 9], max_tokens=600, extra_body=only)
    drafted, accepted = (server.metric(n) - old for n, old in zip(names, before, strict=True))
    assert 0 < drafted == accepted < 600
    by_position = "spec_decode_num_{}_tokens_per_pos_total".format
    assert server.metric(by_position("accepted")) == server.metric(names[1])
    rounds = server.metric("spec_decode_num_drafts_total")
    assert server.metric(by_position("verified"), position="0") == rounds


def answer_despite(server, fault, body):
    """The tokens of each choice of a stream, which `fault` strikes once it has begun."""
    body = body | {"max_tokens": 600, "seed": 1, "n": 2}
    body |= dict.fromkeys(["ignore_eos", "stream", "return_token_ids"], True)
    stream = server.send("/v1/completions", body).getresponse()
    first = stream.readline()
    fault()
    tokens = {}
    for event in (first + stream.read()).decode().split("\n\n")[:-2]:
        for choice in json.loads(event[6:])["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice["token_ids"])
    return tokens


def test_a_stream_outlives_a_frozen_rank(server):
    def freeze():
        ranks[1].suspend()
        (labels,) = re.findall(r"^vllm:lora_requests_info{(.*)}", server.metrics_page(), re.M)
        assert labels == 'max_lora="1",running_lora_adapters="tuned",waiting_lora_adapters=""'

    ranks, body = ranks_of(server.engine), {"model": "tuned", "prompt": "a"}
    assert answer_despite(server, lambda: None, body) == answer_despite(server, freeze, body)
    assert "rank 1 on " in server.log.read_text() and server.metric("engine_restarts_total") == 1
    assert gone(ranks)


def test_replicas_share_the_load_and_keep_their_prefixes(talker, tmp_path):
    def cached(prompts):
        usage = server.client.completions.create(model="", prompt=prompts, max_tokens=2).usage
        return usage.prompt_tokens_details.cached_tokens

    prompts = [[100 + i] * 65 for i in range(4)]
    with Server(tmp_path / "log", talker, "--data-parallel-size", 2) as server:
        assert server.fetch("/v1/load_lora_adapter", {}).status == 404
        assert cached(prompts) == 0
        assert list(map(cached, prompts)) == [64] * 4
        server.wait_until_idle()
        assert [server.metric("prompt_tokens_total", engine=i) for i in "01"] == [4 * 65] * 2
        body = {"prompt": ["a", "b"]}
        expected = answer_despite(server, lambda: None, body)
        assert answer_despite(server, server.engine.kill, body) == expected
        assert server.metric("engine_restarts_total") == 1
