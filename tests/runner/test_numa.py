"""Threads and weights go by NUMA node. Here each of two cores plays a node."""

import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from octavo import ops
from octavo.core.system import cores
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C
from tests import tiny
from tests.ops.harness import threads

CPUS = sorted(os.sched_getaffinity(0))
needs_two = pytest.mark.skipif(len(CPUS) < 2, reason="needs two cores")


def on_a_new_thread(function):
    """OpenMP gives it a pool of its own, so the tests' own pool is never bound."""
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function).result()
    finally:
        _C.numa.set_nodes([])


def tasks():
    return {int(each.name) for each in Path("/proc/self/task").iterdir()}


def test_nodes_are_read_from_the_system(tmp_path, monkeypatch):
    for cpu in range(8):
        (tmp_path / f"cpu{cpu}" / f"node{cpu % 2 * 10}").mkdir(parents=True)
    monkeypatch.setattr(cores, "_CPUS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 4, 7})
    assert cores.cpus_by_node() == [[0, 2, 4], [1, 7]]


@needs_two
def test_an_engine_binds_its_workers_leaves_its_caller_free_and_answers_alike(
    make_llm, monkeypatch
):
    prompts = [tiny.random_prompt(random.Random(n), n) for n in (300, 5)]

    def answer():
        outputs = tiny.generate(make_llm(), prompts, temperature=0, logprobs=2, max_tokens=4)
        return [each.outputs for each in outputs]

    def answer_on_two_nodes():
        before = tasks()
        with threads(4):
            answers = answer()
            streamed_zeros((1,), torch.uint8)  # The whole team, however busy the machine is.
            bound = [os.sched_getaffinity(task) for task in sorted(tasks() - before)]
        return answers, [each for each in bound if len(each) == 1], os.sched_getaffinity(0)

    expected = answer()
    monkeypatch.setattr(cores, "cpus_by_node", lambda: [CPUS[:1], CPUS[1:2]])
    answers, workers, caller = on_a_new_thread(answer_on_two_nodes)
    assert answers == expected
    assert workers == [{CPUS[0]}, {CPUS[1]}, {CPUS[1]}]
    assert caller == set(CPUS)


@needs_two
def test_each_thread_is_the_first_to_touch_its_share():
    def faults_by_thread():
        _C.numa.set_nodes([CPUS[:1], CPUS[1:2]])
        before = tasks()
        with threads(2):
            streamed_zeros((1,), torch.uint8)
            team = threading.get_native_id(), *(tasks() - before)
            earlier = list(map(page_faults, team))
            streamed_zeros((128 << 20,), torch.uint8)
            return [page_faults(task) - count for task, count in zip(team, earlier, strict=True)]

    def page_faults(task):
        return int(Path(f"/proc/self/task/{task}/stat").read_text().rpartition(")")[2].split()[7])

    assert [count >= 31 for count in on_a_new_thread(faults_by_thread)] == [True, True]  # Of 2 MiB.


@pytest.mark.parametrize("seed", range(8))
def test_any_nodes_and_threads_cover_every_output(seed):
    rng = random.Random(seed)
    x = torch.randn(rng.choice([1, 9, 150, 400]), 40)
    packed = ops.pack_linear(torch.randn(2 * rng.randint(1, 700), 40), gated=seed % 2 == 0)

    def multiply():
        _C.numa.set_nodes([CPUS[:1] * rng.randint(1, 5) for _ in range(rng.randint(2, 4))])
        with threads(rng.randint(2, 13)):
            return ops.linear(x, packed)

    assert torch.equal(on_a_new_thread(multiply), ops.linear(x, packed))
