"""Capturing graphs, and a host that runs ahead of its GPU."""

import logging
import random

import pytest
import torch
from torch import distributed

from octavo import ops
from octavo.layers.base import Extent
from octavo.layers.collectives import ParallelState
from octavo.runner.device import Mirrored, download, upload
from octavo.runner.graphs import Captured, GraphPool
from octavo.runner.runner import Runner
from tests import tiny
from tests.emulator import EmulatedGraphs
from tests.ops.harness import EMULATED, GPU_BACKENDS

DEVICE = torch.device("cpu") if EMULATED else torch.device("cuda", 0)
LARGEST = Extent(40, 40, 99)
on_hardware = pytest.mark.skipif(EMULATED, reason="the emulator has no streams")


class Pools:
    """Makes pools that note what they capture and replay, and fail at some numbers of tokens."""

    def __init__(self, failing=()):
        self.failing, self.made, self.captured, self.ran, self.replayed = failing, 0, [], [], []

    def forward(self, extent):
        self.ran.append(extent)
        return extent

    def __call__(self):
        self.made += 1
        pool, number = EmulatedGraphs(), self.made

        def capture(function):
            extent = self.ran[-1]  # That of the warm-up.
            if extent.tokens in self.failing:
                raise torch.OutOfMemoryError("no room\nmore advice")
            self.captured.append(extent)
            return lambda: self.replayed.append(number) or function()

        pool.capture = capture
        return pool


def test_a_graph_is_captured_once_for_each_bucket_and_kind_of_step():
    pools = Pools()
    graphs = Captured(pools.forward, LARGEST, pools)
    for step in (3, 1, 9), (4, 1, 99), (3, 2, 9), (33, 33, 50), (3, 1, 100):
        assert graphs.run(Extent(*step)).tokens == graphs.padded(Extent(*step)) >= step[0]
    assert pools.captured == [Extent(4, 1, 99), Extent(4, 4, 99), LARGEST] and len(pools.ran) == 5


def test_after_a_failed_capture_no_old_graph_runs_and_every_step_runs_once(caplog):
    pools = Pools(failing={4, 8, 16})
    graphs, sizes = Captured(pools.forward, LARGEST, pools), [1, 1, 3, 3, 1, 1, 8, 9, 1, 1]
    with caplog.at_level(logging.WARNING):
        padded = [graphs.run(Extent(tokens, 1, 9)).tokens for tokens in sizes]
    assert padded == [extent.tokens for extent in pools.ran] == [1, 1, 4, 4, 1, 1, 8, 16, 1, 1]
    assert pools.replayed == [1, 2]  # And after the third failure, it gives up.
    (line,) = caplog.messages
    assert "4 tokens failed (no room)" in line


@pytest.mark.gpu
@on_hardware
def test_a_capture_that_cuda_invalidates_leaves_the_gpu_usable():
    x, weight = torch.randn(2, 64, 64, device=DEVICE).half()

    def forward(extent):
        out = ops.activate(x[: extent.tokens] @ weight, "relu")
        if extent.tokens == 4:
            out.sum().item()  # A wait, which no capture allows.
        return out

    graphs = Captured(forward, LARGEST, lambda: GraphPool(DEVICE))
    for tokens in 1, 1, 4, 4, 1, 1, 8, 8:
        x.normal_()
        step = Extent(tokens, 1, 9)
        torch.testing.assert_close(graphs.run(step), forward(step))


@pytest.mark.gpu
@on_hardware
def test_nccl_collectives_replay_from_a_graph():
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    place, x = ParallelState(group=distributed.new_group([0])), torch.zeros(8, 64, device=DEVICE)

    def forward(extent):
        out = ops.activate(x[: extent.tokens], "relu")
        place.all_reduce(out)
        return torch.cat(place.all_gather(out))

    graphs = Captured(forward, LARGEST, lambda: GraphPool(DEVICE))
    for _ in range(3):
        x.normal_()
        assert torch.equal(graphs.run(Extent(8, 1, 9)), x.relu())
    assert graphs._graphs
    del graphs  # NCCL waits for every graph that holds its communicator.
    distributed.destroy_process_group()


def hold_up_the_gpu():
    if not EMULATED:
        torch.cuda._sleep(50_000_000)  # Cycles: about 30 ms.


@pytest.mark.gpu
def test_staging_buffers_last_until_the_gpu_has_read_them():
    with GPU_BACKENDS[0].selected():
        mirrored, fetches = Mirrored((1000,), DEVICE), []
        hold_up_the_gpu()
        for step in range(20):
            mirrored.host.fill_(step)
            mirrored.send(...)
            fetches.append(download(mirrored.tensor + upload([100 * step] * 1000, DEVICE)))
    assert [fetch()[0].unique().tolist() for fetch in fetches] == [[101 * n] for n in range(20)]


@pytest.mark.gpu
def test_answers_do_not_depend_on_how_far_the_host_is_ahead(make_llm, monkeypatch):
    prompts = [tiny.random_prompt(random.Random(n), n) for n in (3, 34, 20)]
    params = {"seed": 1, "logprobs": 1, "prompt_logprobs": 0, "repetition_penalty": 1.3}
    small = {"max_num_batched_tokens": 16, "max_num_seqs": 2, "num_gpu_blocks_override": 16}

    def answers():
        llm = make_llm(device=DEVICE.type, dtype="float16", **small)
        outputs = tiny.generate(llm, prompts, max_tokens=3 if EMULATED else 30, **params)
        return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs]

    with GPU_BACKENDS[0].selected():
        expected, forward = answers(), Runner.forward
        monkeypatch.setattr(Runner, "forward", lambda *a: hold_up_the_gpu() or forward(*a))
        assert answers() == expected
