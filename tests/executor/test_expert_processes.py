"""Experts divided among real ranks, in processes."""

import json
import time
from contextlib import closing

import psutil
import pytest
from msgspec.structs import replace

from octavo.core.step import ExecutorFailed
from octavo.executor.processes import Processes
from tests import tiny_media
from tests.executor.test_expert_parallel import PROMPTS, layout
from tests.executor.test_processes import gone, ranks_of
from tests.models import test_experts
from tests.models.test_families import CHUNKED, scored
from tests.server.running import Server


def cpu_seconds(processes):
    return sum(sum(each.cpu_times()[:2]) for each in processes)


@pytest.mark.extended
def test_four_ranks_give_one_ranks_bits_rest_when_idle_and_miss_an_idle_one(tmp_path, make_llm):
    test_experts.save(tmp_path, "qwen2_moe")
    llm, ranks = make_llm(tmp_path, **CHUNKED, **layout(4)), ranks_of(psutil.Process())
    assert scored(llm, PROMPTS) == scored(make_llm(tmp_path, **CHUNKED), PROMPTS)
    before = cpu_seconds(ranks)
    time.sleep(1)
    assert cpu_seconds(ranks) - before < 0.2

    ranks[3].kill()
    with pytest.raises(ExecutorFailed, match=r"^rank 3 on \S+: its process was ended by signal 9"):
        scored(llm, PROMPTS[0])
    assert gone(ranks)


@pytest.mark.slow
def test_ranks_that_share_no_memory_give_the_same_through_gloo(tmp_path, make_llm, monkeypatch):
    def apart(launcher, *arguments, start=Processes.__init__):
        start(launcher, *arguments)
        launcher.placements[1] = replace(launcher.placements[1], address="localhost")

    monkeypatch.setattr(Processes, "__init__", apart)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    test_experts.save(tmp_path, "qwen2_moe")
    llm = make_llm(tmp_path, **CHUNKED, **layout(2, stages=2))
    shared = [sum("octavo-" in m.path for m in r.memory_maps()) for r in ranks_of(psutil.Process())]
    assert shared == [1, 0, 2, 1]  # Rank 1 reaches its peer and its next stage through Gloo.
    assert scored(llm, PROMPTS) == scored(make_llm(tmp_path, **CHUNKED), PROMPTS)


@pytest.mark.slow
def test_a_server_outlives_a_frozen_replica_that_had_no_request(tmp_path):
    test_experts.save(tmp_path, "qwen2_moe", vocab_size=259)
    tiny_media.byte_tokenizer().save_pretrained(tmp_path)
    flags = "-dp", 2, "-ep", "--distributed-timeout-seconds", 10, "--served-model-name", "m"
    body = {"model": "m", "prompt": "Hello", "temperature": 0, "logprobs": 1}
    with Server(tmp_path / "log", tmp_path, *flags) as server:
        expected, ranks = server.json("/v1/completions", body)["choices"], ranks_of(server.engine)
        ranks[1].suspend()
        with closing(server.send("/v1/completions", body)) as connection:
            connection.sock.settimeout(300)
            assert json.load(connection.getresponse())["choices"] == expected
        assert gone(ranks) and server.metric("engine_restarts_total") == 1
        log = server.log.read_text()
    assert "experts divided among 2" in log and "rank 1 on" in log and "silent for 10 s" in log
