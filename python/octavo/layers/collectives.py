"""A rank's position among the others, and the collectives between them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed

from octavo.ops.runtime.callbacks import callback
from octavo.ops.shared_group import SharedGroup


@dataclass(frozen=True)
class SharedGroups:
    """The ranks that this one reaches through shared memory. Torch's libraries reach the others."""

    stage: SharedGroup | None = None
    previous: SharedGroup | None = None
    """This rank and the same shard of the stage before."""
    next: SharedGroup | None = None


@dataclass(frozen=True)
class ParallelState:
    """A rank, and the sizes of tensor (`shards`) and pipeline (`stages`) parallelism.

    Ranks are numbered stage by stage, so those of one tensor-parallel group are consecutive.
    """

    rank: int = 0
    shards: int = 1
    stages: int = 1
    group: Any = None
    """torch's process group of this stage's ranks."""
    shared: SharedGroups = field(default_factory=SharedGroups)

    @property
    def shard(self) -> int:
        """The tensor-parallel rank."""
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        """The pipeline-parallel rank."""
        return self.rank // self.shards

    def local_range(self, total: int, unit: int = 1) -> range:
        """This shard's part of `range(total)`, which is split at multiples of `unit`."""
        units = -(-total // unit)
        start, stop = (-(-units * i // self.shards) * unit for i in (self.shard, self.shard + 1))
        return range(start, min(stop, total))

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every shard's `x`, in rank order. It is contiguous, and is `[tokens, ...]`."""
        gathered = x.new_empty(self.shards, *x.shape)
        pieces = list(gathered)
        if self.shared.stage:
            self.shared.stage.all_gather(gathered.flatten(2), x.flatten(1))
            return pieces
        if x.is_cuda:
            distributed.all_gather(pieces, x, self.group)
            return pieces
        # Point to point, as Gloo's own collectives add a hand-over to a thread, and a copy.
        pieces[self.shard].copy_(x)
        own, group = pieces[self.shard], self.group
        others = [i for i in range(self.shards) if i != self.shard]
        works: list[Any] = [distributed.irecv(pieces[i], group=group, group_src=i) for i in others]
        works += [distributed.isend(own, group=group, group_dst=i) for i in others]
        for work in works:
            work.wait()
        return pieces

    def all_reduce(self, x: Tensor) -> None:
        """Replace `x` with its sum over the shards. A graph repeats this at each replay."""
        if self.shared.stage:
            self.shared.stage.all_reduce(x)
        elif x.is_cuda:
            distributed.all_reduce(x, group=self.group)
        else:
            callback(self._add_in_rank_order, x)

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """The smallest of all the ranks' values on GPUs; on a CPU, this rank's own."""
        if device.type != "cuda" or self.shards * self.stages == 1:
            return value
        values = torch.tensor(value, device=device)
        everyone = self.group if self.stages == 1 else None  # A launcher's world may be larger.
        distributed.all_reduce(values, distributed.ReduceOp.MIN, everyone)
        return int(values)

    def send_to_next_stage(self, x: Tensor) -> None:
        if self.shared.next:
            self.shared.next.send(x)
        else:
            distributed.send(x, self.rank + self.shards)

    def receive_from_previous_stage(self, x: Tensor) -> None:
        if self.shared.previous:
            self.shared.previous.receive(x)
        else:
            distributed.recv(x, self.rank - self.shards)

    def _add_in_rank_order(self, x: Tensor) -> None:
        """A ring's order would depend on where in the batch an element lies."""
        first, second, *rest = self.all_gather(x)
        torch.add(first, second, out=x)
        for piece in rest:
            x += piece


SINGLE_RANK = ParallelState()
"""The state of a model that is not split."""
