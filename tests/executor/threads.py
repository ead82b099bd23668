"""Ranks as threads of the test's process. Starting real ones takes seconds each."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from octavo.core.step import Limits
from octavo.layers.collectives import ParallelState, SharedGroups
from octavo.ops.shared_group import memory_shape, shared_group
from octavo.runner.model_shard import save_shard
from octavo.runner.runner import Runner

CPU = torch.device("cpu")


def group(shape, timeout=30):
    memory = torch.zeros(shape)
    return [shared_group(memory, rank, timeout) for rank in range(len(memory))]


def parallel_states(shards, stages):
    ranks = range(shards * stages)
    within = [None] * len(ranks)
    if shards > 1:
        within = [each for _ in range(stages) for each in group(memory_shape(shards, sends=False))]
    pairs = [group(memory_shape(2, sends=True)) for _ in ranks[shards:]]
    before = [None] * shards + [second for _, second in pairs]
    after = [first for first, _ in pairs] + [None] * shards
    shared = map(SharedGroups, within, before, after)
    return [ParallelState(rank, shards, stages, shared=next(shared)) for rank in ranks]


class ThreadExecutor:
    def __init__(self, options, replica=0):
        shards = options.parallel.tensor_parallel_size
        self.steps_in_flight = stages = options.parallel.pipeline_parallel_size
        ranks = range(shards * stages)
        self._options, self._output_rank = options, len(ranks) - shards
        self._states = parallel_states(shards, stages)
        self._threads = [ThreadPoolExecutor(1) for _ in ranks]
        self.runners = [Runner(options, CPU, state) for state in self._states]
        self.limits = Limits.common([each.limits for each in self.runners])

    def forward(self, plan):
        self._plan = plan

    def sample(self, masks):
        def step(runner, plan):
            runner.forward(plan)
            return runner.sample(masks)()

        pairs = zip(self._threads, self.runners, strict=True)
        futures = [thread.submit(step, runner, self._plan) for thread, runner in pairs]
        return lambda: [future.result() for future in futures][self._output_rank]

    def transfer(self, transfers, on_outcome):
        for thread, runner in zip(self._threads, self.runners, strict=True):
            thread.submit(runner.transfer, transfers, on_outcome)

    def change(self, change):
        pairs = zip(self._threads, self.runners, strict=True)
        outcomes = [thread.submit(runner.change, change).result() for thread, runner in pairs]
        self.limits = Limits.common([each.limits for each in self.runners])
        return outcomes

    def check(self):
        pass

    def save(self, folder, part_bytes):
        for state in self._states:
            save_shard(self._options, state, CPU, Path(folder), part_bytes)

    def close(self):
        for thread in self._threads:
            thread.shutdown()
