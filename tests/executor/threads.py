"""Ranks as threads of the test's process. Starting real ones takes seconds each."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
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


def parallel_states(shards, stages, replicas=1):
    ranks = range(shards * stages * replicas)
    group_of = cache(lambda members, sends: group(memory_shape(len(members), sends=sends)))

    def connected(state):
        def join(members, sends=False):
            if len(members) > 1 and set(members) <= set(ranks):
                return group_of(members, sends)[members.index(state.rank)]
            return None

        rank, size = state.rank, state.stage_size
        stages = join((rank - size, rank), True), join((rank, rank + size), True)
        shared = SharedGroups(join(state.shard_ranks), *stages, join(state.peer_ranks))
        return replace(state, shared=shared)

    return [connected(ParallelState(rank, shards, stages, replicas=replicas)) for rank in ranks]


class ThreadExecutor:
    def __init__(self, options, replica=0):
        parallel = options.parallel
        shards = parallel.tensor_parallel_size
        self.steps_in_flight = stages = parallel.pipeline_parallel_size
        self._options, self._output_rank = options, -shards
        self._states = parallel_states(shards, stages, parallel.joint_replicas)
        self._threads = [ThreadPoolExecutor(1) for _ in self._states]
        self.runners = [Runner(options, CPU, state) for state in self._states]
        self.limits = Limits.common([each.limits for each in self.runners])

    def forward(self, *plans):
        ranks = zip(self._threads, self.runners, self._states, strict=True)
        self._started = [thread.submit(r.forward, plans[s.replica]) for thread, r, s in ranks]

    def sample(self, masks, replica=0):
        started = self._started
        futures = self._submit(replica, lambda runner: runner.sample(masks)())

        def collect():
            return [future.result() for future in started + futures][self._output_rank]

        return collect

    def transfer(self, transfers, on_outcome, replica=0):
        self._submit(replica, lambda runner: runner.transfer(transfers, on_outcome))

    def _submit(self, replica, work):
        ranks = zip(self._threads, self.runners, self._states, strict=True)
        return [thread.submit(work, r) for thread, r, state in ranks if state.replica == replica]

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
