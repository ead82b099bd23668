"""A rank's position among the others, and the collectives between them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed

from octavo.core.options import ParallelOptions
from octavo.ops.runtime import invariance
from octavo.ops.runtime.callbacks import callback
from octavo.ops.shared_group import SharedGroup


@dataclass(frozen=True)
class SharedGroups:
    """The ranks that this one reaches through shared memory. Torch's libraries reach the others."""

    stage: SharedGroup | None = None
    previous: SharedGroup | None = None
    """This rank and the same shard of the stage before."""
    next: SharedGroup | None = None
    peers: SharedGroup | None = None
    """The same shard of this stage in every replica."""


@dataclass(frozen=True)
class ParallelState:
    """A rank, and the sizes of tensor (`shards`) and pipeline (`stages`) parallelism.

    Ranks are numbered stage by stage, and within a stage replica by replica, so those that talk the
    most are consecutive.
    """

    rank: int = 0
    shards: int = 1
    stages: int = 1
    group: Any = None
    """torch's process group of this stage's shards."""
    shared: SharedGroups = field(default_factory=SharedGroups)
    replicas: int = 1
    """How many replicas share their experts. Those that share nothing know nothing of another."""
    peers: Any = None
    """torch's process group of the same shard of this stage in every replica."""

    @staticmethod
    def of(options: ParallelOptions, rank: int = 0) -> "ParallelState":
        """The position of one of an engine's ranks, with no connection to the others."""
        sizes = options.tensor_parallel_size, options.pipeline_parallel_size
        return ParallelState(rank, *sizes, replicas=options.joint_replicas)

    @property
    def stage_size(self) -> int:
        """How many ranks a stage has."""
        return self.shards * self.replicas

    @property
    def world_size(self) -> int:
        return self.stage_size * self.stages

    @property
    def shard(self) -> int:
        """The tensor-parallel rank."""
        return self.rank % self.shards

    @property
    def stage(self) -> int:
        """The pipeline-parallel rank."""
        return self.rank // self.stage_size

    @property
    def replica(self) -> int:
        """The data-parallel rank."""
        return self.rank % self.stage_size // self.shards

    @property
    def rank_in_replica(self) -> int:
        return self.stage * self.shards + self.shard

    @property
    def shard_ranks(self) -> range:
        """The ranks of `group`."""
        return range(self.rank - self.shard, self.rank - self.shard + self.shards)

    @property
    def peer_ranks(self) -> range:
        """The ranks of `peers`."""
        first = self.stage * self.stage_size
        return range(first + self.shard, first + self.stage_size, self.shards)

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
        elif x.is_cuda and (self.shards == 2 or not invariance.required()):  # Two have no order.
            distributed.all_reduce(x, group=self.group)
        else:
            callback(self._add_in_rank_order, x)

    def all_to_all(self, pieces: Sequence[Tensor], rows: list[int], most: int) -> Tensor:
        """Send a contiguous matrix to each replica, and return what they have sent, joined.

        `rows` says how much comes from each, and `most` how much any replica sends to any.
        """
        own = pieces[self.replica]
        if self.replicas == 1:
            return own
        joined = own.new_empty(sum(rows), own.shape[1])
        targets = list(joined.split(rows))
        if self.shared.peers:
            _all_to_all_padded(self.shared.peers, targets, pieces, most)
        elif own.is_cuda:
            distributed.all_to_all(targets, list(pieces), self.peers)
        else:
            targets[self.replica].copy_(own)
            others = [i for i in range(self.replicas) if i != self.replica]
            works = [self.peers.recv([targets[i]], i, 0) for i in others if len(targets[i])]
            works += [self.peers.send([pieces[i]], i, 0) for i in others if len(pieces[i])]
            for work in works:
                work.wait()
        return joined

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """The smallest of all the ranks' values on GPUs; on a CPU, this rank's own."""
        if device.type != "cuda" or self.world_size == 1:
            return value
        values = torch.tensor(value, device=device)
        # A launcher's world may be larger.
        everyone = self.group if self.world_size == self.shards else None
        distributed.all_reduce(values, distributed.ReduceOp.MIN, everyone)
        return int(values)

    def send_to_next_stage(self, x: Tensor) -> None:
        if self.shared.next:
            self.shared.next.send(x)
        else:
            distributed.send(x, self.rank + self.stage_size)

    def receive_from_previous_stage(self, x: Tensor) -> None:
        if self.shared.previous:
            self.shared.previous.receive(x)
        else:
            distributed.recv(x, self.rank - self.stage_size)

    def _add_in_rank_order(self, x: Tensor) -> None:
        """A ring's order would depend on where in the batch an element lies."""
        first, second, *rest = self.all_gather(x)
        torch.add(first, second, out=x)
        for piece in rest:
            x += piece


def _all_to_all_padded(
    group: SharedGroup, targets: Sequence[Tensor], pieces: Sequence[Tensor], most: int
) -> None:
    """Shared memory moves equal runs of floats, whatever their bits stand for."""
    dtype, width = pieces[0].dtype, pieces[0].shape[1]
    if not most:
        return
    floats = -(-most * width * dtype.itemsize // 4)
    received, sent = torch.empty(2, len(pieces), floats, dtype=torch.float32)
    for lane, piece in zip(sent.view(dtype), pieces, strict=True):
        lane[: piece.numel()] = piece.flatten()
    group.all_to_all(received, sent)
    for lane, target in zip(received.view(dtype), targets, strict=True):
        target.copy_(lane[: target.numel()].view(target.shape))


SINGLE_RANK = ParallelState()
"""The state of a model that is not split."""
