"""Ranks as threads of the test's process. Starting real ones takes seconds each."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue

import torch

from octavo.core.step import Limits
from octavo.layers.collectives import ParallelState
from octavo.runner.model_shard import save_shard
from octavo.runner.runner import Runner

CPU = torch.device("cpu")


@dataclass(frozen=True)
class ThreadParallelState(ParallelState):
    """Collectives between threads. `group` has a queue for each sender and receiver."""

    def all_gather(self, x):
        peers = range(self.rank - self.shard, self.rank - self.shard + self.shards)
        for peer in peers:
            self.group[self.rank][peer].put(x.clone())
        return [self.group[peer][self.rank].get(timeout=30) for peer in peers]

    def send_to_next_stage(self, x):
        self.group[self.rank][self.rank + self.shards].put(x.clone())

    def receive_from_previous_stage(self, x):
        x.copy_(self.group[self.rank - self.shards][self.rank].get(timeout=30))


class ThreadExecutor:
    def __init__(self, options, replica=0):
        shards = options.parallel.tensor_parallel_size
        self.steps_in_flight = stages = options.parallel.pipeline_parallel_size
        ranks = range(shards * stages)
        queues = [[SimpleQueue() for _ in ranks] for _ in ranks]
        self._options, self._output_rank = options, len(ranks) - shards
        self._states = [ThreadParallelState(rank, shards, stages, queues) for rank in ranks]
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

    def check(self):
        pass

    def save(self, folder, part_bytes):
        for state in self._states:
            save_shard(self._options, state, CPU, Path(folder), part_bytes)

    def close(self):
        for thread in self._threads:
            thread.shutdown()
