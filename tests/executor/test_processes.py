"""Real ranks, in processes."""

import os
import random
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from octavo.core.step import ExecutorFailed
from octavo.executor import rendezvous
from octavo.executor.worker_group import WorkerGroup
from octavo.layers.collectives import ParallelState
from tests import tiny
from tests.waiting import wait_until

PROMPT = tiny.random_prompt(random.Random(0), 40)


def ranks_of(process):
    workers = (c for c in process.children(recursive=True) if "executor.worker" in str(c.cmdline()))
    return sorted(workers, key=lambda child: child.pid)


def gone(processes):
    return not psutil.wait_procs(processes, 0)[1] or all(
        each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, 0)[1]
    )


@pytest.mark.extended
def test_the_life_and_death_of_four_ranks(tiny_llama, make_llm, tmp_path, monkeypatch):
    llm = make_llm(dtype="float32", tensor_parallel_size=2, pipeline_parallel_size=2)
    model, ranks = AutoModelForCausalLM.from_pretrained(tiny_llama), ranks_of(psutil.Process())
    tiny.assert_matches_transformers(llm, model, PROMPT)
    addresses = {each.laddr.ip for rank in ranks for each in rank.net_connections()}
    assert {each.removeprefix("::ffff:") for each in addresses} == {"127.0.0.1"}

    with pytest.raises(ValueError, match="logits_processors cannot reach"):
        tiny.generate(llm, PROMPT, logits_processors=[lambda _, logits: logits])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            WorkerGroup, "replies", lambda *_: signal.default_int_handler(signal.SIGINT, None)
        )
        tiny.generate(llm, [PROMPT] * 3)
    tiny.assert_matches_transformers(llm, model, PROMPT)
    llm.save_sharded_state(tmp_path / "saved")
    assert len(list((tmp_path / "saved").glob("model-rank-*"))) == 4

    ranks[2].kill()
    for _ in range(2):
        with pytest.raises(
            ExecutorFailed, match=r"^rank 2 on \S+: its process was ended by signal 9"
        ):
            tiny.generate(llm, PROMPT)
    assert gone(ranks)


def test_a_rank_that_freezes_while_loading_is_named(make_llm, monkeypatch):
    start = WorkerGroup.__init__

    def freeze_one(*arguments):
        start(*arguments)
        ranks.extend(ranks_of(psutil.Process()))
        ranks[1].suspend()

    ranks = []
    monkeypatch.setattr(WorkerGroup, "__init__", freeze_one)
    with pytest.raises(ValueError, match=r"rank 1 on \S+: silent for 2 s"):
        make_llm(pipeline_parallel_size=2, distributed_timeout_seconds=2)
    assert gone(ranks)


def test_killing_a_script_that_has_no_main_guard_leaves_no_rank(tiny_llama, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"from octavo import LLM\n"
        f"LLM({str(tiny_llama)!r}, skip_tokenizer_init=True, tensor_parallel_size=2)"
    )
    with subprocess.Popen([sys.executable, script]) as driver:
        wait_until(lambda: len(ranks_of(psutil.Process(driver.pid))) == 2)
        ranks = ranks_of(psutil.Process(driver.pid))
        wait_until(lambda: all(rank.num_threads() > 1 for rank in ranks))
        ranks[0].suspend()
        os.kill(driver.pid, signal.SIGKILL)
    wait_until(lambda: gone(ranks), 10)


def test_an_all_reduce_that_delivers_other_data_is_caught(monkeypatch):
    monkeypatch.setattr(rendezvous.distributed, "all_reduce", lambda _: None)
    with pytest.raises(RuntimeError, match="wrong data"):
        rendezvous._test_collectives(ParallelState(0, 2), torch.device("cpu"))
