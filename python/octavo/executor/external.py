"""One runner in each of the processes that a launcher such as torchrun has started.

No process drives the others. Each has an engine of its own, and the ranks of a tensor group make
the same plans because they get the same calls. The ranks of other groups are free to differ.
"""

import os
from dataclasses import replace
from datetime import timedelta

import torch
import xxhash
from msgspec import structs
from torch import distributed

from octavo.core.options import EngineOptions
from octavo.core.step import StepPlan
from octavo.core.validation import InvalidValue
from octavo.executor.local import LocalExecutor
from octavo.executor.shared_memory import join_shared_groups
from octavo.layers.collectives import SINGLE_RANK, ParallelState
from octavo.runner.device import resolve_device, working_on

_TIMEOUTS = 10  # In multiples of distributed_timeout_seconds: a rank may be busy training.
_SIZED = "pages", "state_slots", "max_sequences"


class ExternalExecutor(LocalExecutor):
    """An `Executor` for this process's rank. All processes must make theirs at the same point."""

    def __init__(self, options: EngineOptions, replica: int = 0) -> None:
        name = options.device.device
        device = resolve_device(name, 0 if ":" in name else int(os.environ.get("LOCAL_RANK", 0)))
        self._peers = parallel = SINGLE_RANK
        if options.parallel.tensor_parallel_size > 1:
            with working_on(device):
                self._peers, parallel = _join(options, device)
        self._load(options, device, parallel)
        if self._peers.shards > 1:  # Each rank has sized its cache by its own free memory.
            least = torch.tensor([getattr(self.limits, name) for name in _SIZED])
            distributed.all_reduce(least, distributed.ReduceOp.MIN, self._peers.group)
            sizes = dict(zip(_SIZED, least.tolist(), strict=True))
            self.limits = structs.replace(self.limits, **sizes, lockstep=True)
            self.runner.limits = self.limits

    def forward(self, plan: StepPlan) -> None:
        if self._peers.shards > 1:
            first, *others = self._peers.all_gather(_digest(plan))
            if not all(map(first.equal, others)):
                raise InvalidValue(
                    "the ranks of a tensor group differ; give each the same options, seed, prompts "
                    "and sampling parameters, in the same calls"
                )
        super().forward(plan)

    def save(self, folder: str, part_bytes: int) -> None:
        if self._peers.shards > 1:
            raise InvalidValue('saving shards needs distributed_executor_backend="mp"; use that')
        super().save(folder, part_bytes)


def _join(options: EngineOptions, device: torch.device) -> tuple[ParallelState, ParallelState]:
    """This rank's tensor group, of consecutive ranks: for host memory, and for `device`."""
    shards = options.parallel.tensor_parallel_size
    timeout = timedelta(seconds=_TIMEOUTS * options.parallel.distributed_timeout_seconds)
    if not distributed.is_initialized():
        if "RANK" not in os.environ:
            raise InvalidValue(
                "external_launcher needs the ranks of a launcher; start this program with torchrun",
                "distributed_executor_backend",
            )
        distributed.init_process_group(timeout=timeout)
    if (world := distributed.get_world_size()) % shards:
        raise InvalidValue(
            f"tensor_parallel_size={shards} must divide the launcher's {world} ranks",
            "tensor_parallel_size",
        )
    group, _ = distributed.new_subgroups(shards, timeout=timeout, backend="gloo")
    on_host = ParallelState(distributed.get_rank() % shards, shards, group=group)
    # Ranks that cannot map each other's memory find that out by trying, so addresses play no part.
    store, seconds = group.get_group_store(), timeout.total_seconds()
    on_host = replace(on_host, shared=join_shared_groups(on_host, [""] * shards, store, seconds))
    if device.type != "cuda":
        return on_host, on_host
    group, _ = distributed.new_subgroups(shards, timeout=timeout, backend="nccl")
    return on_host, ParallelState(on_host.rank, shards, group=group)


def _digest(plan: StepPlan) -> torch.Tensor:
    """What the ranks must agree on, hashed into a row of floats."""
    admitted = [
        (
            each.tokens,
            each.seed,
            structs.replace(each.sampling, processors=[]),
            each.adapter and each.adapter.digest,
            [item.digest for item in each.media],
        )
        for each in plan.admissions
    ]
    text = repr((plan.seq_indices, plan.starts, plan.counts, admitted))
    return torch.tensor([list(xxhash.xxh3_64_digest(text.encode()))], dtype=torch.float32)
