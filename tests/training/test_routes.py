"""A trainer and a real server."""

import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from octavo import LLM, SamplingParams, TrainerClient
from tests.frontend.inputs.test_lora import save_adapter
from tests.server.running import KEY, Server
from tests.training.test_adapters import overwrite_unnoticed
from tests.waiting import wait_until

pytestmark = pytest.mark.extended

PROMPT = list(range(10, 50))
SAMPLING = {"temperature": 0.7, "top_p": 0.9, "seed": 1, "logprobs": 0, "max_tokens": 6}
BODY = {"prompt": PROMPT, "return_token_ids": True} | SAMPLING
NORM = {"names": ["model.norm.weight"], "dtype_names": ["float32"], "shapes": [[48]]}


@pytest.fixture(scope="module")
def server(talkers, tmp_path_factory):
    flags = (
        f"--api-key {KEY} --enable-sleep-mode --logprobs-mode processed_logprobs --enable-lora "
        f"--enable-lora-routes --num-gpu-blocks-override 64 --distributed-timeout-seconds 3"
    )
    log = tmp_path_factory.mktemp("server") / "log"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_SERVER_DEV_MODE", "1")
        starting = Server(log, talkers.old, *flags.split())
    with starting as running:
        yield running


@pytest.fixture(scope="module")
def expected(talkers):
    """The answers of fresh engines: to the old weights, and to the new."""

    def fresh(folder):
        with LLM(folder, logprobs_mode="processed_logprobs", num_gpu_blocks_override=64) as llm:
            params = SamplingParams(**SAMPLING)
            sample = llm.generate({"prompt_token_ids": PROMPT}, params)[0].outputs[0]
        pairs = zip(sample.token_ids, sample.logprobs, strict=True)
        return sample.token_ids, [each[token].logprob for token, each in pairs]

    return fresh(talkers.old), fresh(talkers.new)


@pytest.fixture
def trainer(server, talkers):
    """A client that has given the server the old weights."""
    client = TrainerClient(server.url, api_key=KEY, timeout=60)
    client.load_weights(load_file(talkers.old / "model.safetensors"))
    return client


def answer(server, **fields):
    (choice,) = server.json("/v1/completions", BODY | fields)["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def failure(server, path="/v1/completions", body=BODY):
    response = server.fetch(path, body)
    return f"{response.status} {json.loads(response.data).get('error', {}).get('message')}"


def test_a_cycle_of_sleep_and_new_weights(server, trainer, talkers, expected):
    assert answer(server) == expected[0]
    assert trainer.post("/sleep", level=2) == {"status": "sleeping", "level": 2}
    assert server.json("/is_sleeping") == {"is_sleeping": True}
    assert failure(server).startswith("503 the engine is asleep")
    assert trainer.post("/wake_up", tags=["weights"])["status"] == "sleeping"
    trainer.load_weights(talkers.trained.named_parameters())
    assert trainer.post("/reset_prefix_cache") == {"success": True}
    assert trainer.post("/wake_up", tags=["kv_cache"])["status"] == "awake"
    assert answer(server) == expected[1] != expected[0]


@pytest.mark.parametrize("mode", ["abort", "wait"])
def test_a_pause_refuses_new_requests(mode, server, trainer, expected):
    trainer.post("/pause", mode=mode)
    assert server.json("/is_paused") == {"is_paused": True}
    for stream in False, True:
        assert failure(server, body=BODY | {"stream": stream}).startswith(
            "503 generation is paused"
        )
    assert server.fetch("/health").status == 200
    trainer.post("/resume")
    assert answer(server) == expected[0]


def test_a_pause_can_keep_them_for_the_new_weights(server, trainer, talkers, expected):
    trainer.post("/pause", mode="keep", clear_cache=False)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(answer, server)
        trainer.load_weights(talkers.stored)
        assert not held.done()
        trainer.post("/resume")
        assert held.result() == expected[1]


def test_a_wrong_tensor_is_named_and_half_an_update_serves_nobody(
    server, trainer, talkers, expected
):
    with pytest.raises(RuntimeError, match=r"400.*no weight colour"):
        trainer.load_weights({"colour": torch.ones(3)})
    assert answer(server) == expected[0]
    with pytest.raises(RuntimeError, match=r"400.*lm_head.weight must have the shape"):
        trainer.load_weights({"model.norm.weight": torch.ones(48), "lm_head.weight": torch.ones(3)})
    assert failure(server).startswith("503 an update broke off")
    trainer.load_weights(talkers.stored)
    assert answer(server) == expected[1]


def test_a_trainer_that_stalls_holds_nothing_up(server, trainer, expected):
    trainer.post("/start_weight_update")
    assert answer(server) == expected[0]  # Once the server has given the update up.
    trainer.post("/start_weight_update")
    assert failure(server, "/update_weights", {"update_info": NORM}).startswith("502 model.norm")
    assert answer(server) == expected[0]


def test_a_trainer_that_dies_in_an_update_holds_nothing_up(server, trainer, talkers, expected):
    code = f"""
import os, torch, octavo
def weights():
    yield "model.norm.weight", torch.ones(48)
    os._exit(9)
octavo.TrainerClient({server.url!r}, api_key={KEY!r}).load_weights(weights())
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 9
    wait_until(lambda: failure(server).startswith("503 an update broke off"))
    TrainerClient(server.url, api_key=KEY).load_weights(talkers.stored)
    assert answer(server) == expected[1]


@pytest.mark.parametrize("length", [47, 49])
def test_a_tensor_of_another_size_than_announced_is_not_taken(length, server, trainer, expected):
    trainer.post("/start_weight_update")
    send = partial(trainer._group.broadcast, torch.ones(length))
    with pytest.raises(RuntimeError, match=rf"502.*{4 * length} bytes were sent"):
        trainer._post_during(send, "/update_weights", {"update_info": NORM})
    assert answer(server) == expected[0]


def test_a_sender_that_skips_the_size_gets_an_error_and_harms_nobody(
    server, trainer, talkers, expected
):
    trainer.post("/start_weight_update")
    group = trainer._group._group
    with pytest.raises(RuntimeError, match=r"502.*model.norm.weight.*its number of bytes"):
        trainer._post_during(
            lambda: group.broadcast(torch.ones(48), 0).wait(),
            "/update_weights",
            {"update_info": NORM},
        )
    assert answer(server) == expected[0]
    TrainerClient(server.url, api_key=KEY).load_weights(talkers.stored)
    assert answer(server) == expected[1]


def test_a_group_that_never_answers_is_given_up(server, trainer, expected):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address, port = silent.getsockname()
        info = {"master_address": address, "master_port": port, "rank_offset": 1, "world_size": 2}
        found = failure(server, "/init_weight_transfer_engine", {"init_info": info})
    assert found.startswith("502 cannot join")
    assert answer(server) == expected[0]


def test_mistakes_are_named(server):
    assert server.fetch("/pause", {}, headers={}).status == 401
    assert server.json("/get_world_size") == {"world_size": 1}
    for path, body, message in [
        ("/sleep?level=3", {}, "level"),
        ("/pause?mode=later", {}, "mode is not valid"),
        ("/wake_up?tags=graphs", {}, "tags is not valid"),
        ("/finish_weight_update", {}, "no update is open"),
        ("/update_weights", {"update_info": NORM | {"shapes": []}}, "one length"),
        ("/update_weights", {"update_info": NORM | {"dtype_names": ["load"]}}, "name of a dtype"),
        ("/update_weights", {"update_info": NORM | {"shapes": [[2**39] * 2]}}, "fewer than"),
        ("/init_weight_transfer_engine", {}, "init_info"),
    ]:
        assert (found := failure(server, path, body)).startswith("400") and message in found


def test_an_adapter_is_replaced_in_place(server, trainer, talkers, tmp_path):
    def load(name, **fields):
        body = {"lora_name": name, "lora_path": str(tmp_path / name)} | fields
        trainer.post("/v1/load_lora_adapter", body)
        return answer(server, model=name)

    for seed in 1, 2:
        save_adapter(tmp_path / str(seed), talkers.trained, seed, target_modules=["v_proj"])
    old, new = load("1"), load("2")
    overwrite_unnoticed(tmp_path / "1", tmp_path / "2")
    assert load("1", load_inplace=True) == new != old


@pytest.mark.slow
def test_every_replica_gets_the_weights(talkers, expected, tmp_path):
    flags = "--enable-training-routes --logprobs-mode processed_logprobs --data-parallel-size 2"
    with Server(tmp_path / "log", talkers.old, *flags.split()) as server:
        client = TrainerClient(server.url)
        client.post("/pause", mode="keep")
        client.load_weights(talkers.stored)
        with ThreadPoolExecutor(4) as pool:
            # With no prefix in common, they go wherever the fewest wait.
            held = [pool.submit(answer, server, cache_salt=str(i)) for i in range(4)]
            wait_until(lambda: server.metric("num_requests_waiting", engine="1"))
            client.post("/resume")
            assert [each.result() for each in held] == [expected[1]] * 4
