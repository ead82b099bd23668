"""How ranks find each other, and test their connections."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from octavo.core.options import ParallelOptions
from octavo.executor.shared_memory import join_shared_groups
from octavo.executor.wire import Placement
from octavo.layers.collectives import ParallelState

_PROBE = 1 << 16  # Large enough to take the path that real tensors do.


class Rendezvous:
    """One rank's part in forming the process groups.

    Rank 0 listens as soon as this is made, and on its own address only.
    """

    def __init__(self, options: ParallelOptions, placements: list[Placement], rank: int) -> None:
        self._options = options
        self._rank = rank
        self._addresses = [placement.address for placement in placements]
        self._own = self._addresses[rank]
        self._master = options.master_addr or placements[0].address
        self._listener, self.port = None, 0
        if rank == 0:
            try:
                family = socket.AF_INET6 if ":" in self._master else socket.AF_INET
                listener = socket.create_server((self._master, options.master_port), family=family)
            except OSError as error:
                raise ValueError(
                    f"cannot listen on {self._master}:{options.master_port} ({error.strerror}); "
                    f"master_addr must be an address of this host, and master_port free"
                ) from None
            self.port, self._listener = listener.getsockname()[1], listener.detach()

    def join(self, port: int, device: torch.device) -> ParallelState:
        options, on_gpu = self._options, device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        if options.world_size == 1:
            return ParallelState()
        # Left alone, both libraries guess an interface, often from a host name that is loopback.
        for name, addresses in psutil.net_if_addrs().items():
            if any(each.address == self._own for each in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        # The driver keeps the real deadlines, since it can say who missed them.
        timeout = timedelta(seconds=100 * options.distributed_timeout_seconds)
        store = TCPStore(
            self._master,
            port,
            options.world_size,
            is_master=self._rank == 0,
            timeout=timeout,
            master_listen_fd=self._listener,
        )
        with nullcontext() if on_gpu else _batch_policy_for_new_threads():
            distributed.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=self._rank,
                world_size=options.world_size,
                timeout=timeout,
            )
            everyone = [ParallelState.of(options, rank) for rank in range(options.world_size)]
            parallel = everyone[self._rank]
            group = _own_group([each.shard_ranks for each in everyone], self._rank, timeout)
            peers = _own_group([each.peer_ranks for each in everyone], self._rank, timeout)
        parallel = replace(parallel, group=group, peers=peers)
        if not on_gpu:
            shared = join_shared_groups(parallel, self._addresses, store, timeout.total_seconds())
            parallel = replace(parallel, shared=shared)
        _test_collectives(parallel, device)
        return parallel


def _own_group(members: list[range], rank: int, timeout: timedelta) -> Any:
    """This rank's process group, given each rank's members. Every rank must make them all."""
    several = (ranks for ranks in dict.fromkeys(members) if len(ranks) > 1)
    groups = {ranks: distributed.new_group(list(ranks), timeout=timeout) for ranks in several}
    return groups.get(members[rank])


@contextmanager
def _batch_policy_for_new_threads() -> Iterator[None]:
    """Give threads that start in here SCHED_BATCH, so that they preempt no other on waking.

    Gloo's would preempt the thread that holds their lock, and then spin for that lock.
    """
    policy, parameters = os.sched_getscheduler(0), os.sched_getparam(0)
    with suppress(OSError):  # A sandbox may forbid it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, policy, parameters)


def _test_collectives(parallel: ParallelState, device: torch.device) -> None:
    """Send known data: a GPU's driver may claim peer-to-peer access, then hang or corrupt it."""
    ramp = torch.arange(_PROBE, device=device)[None] % 8 + 1

    def expect(found: torch.Tensor, factor: int, what: str) -> None:
        if not torch.equal(found, ramp.float() * factor):
            raise RuntimeError(f"{what} delivered wrong data")

    own = ramp.float() * (parallel.rank + 1)
    everyone, first = own.clone(), parallel.rank - parallel.shard
    distributed.all_reduce(everyone)
    expect(everyone, sum(range(parallel.world_size + 1)), "an all-reduce of all ranks")
    if parallel.stage > 0:
        parallel.receive_from_previous_stage(everyone)
        expect(everyone, parallel.rank - parallel.stage_size + 1, "the stage before this one")
    if parallel.stage < parallel.stages - 1:
        parallel.send_to_next_stage(own)
    if (replicas := parallel.replicas) > 1:
        rows = parallel.all_to_all([own] * replicas, [1] * replicas, 1)
        for row, rank in zip(rows, parallel.peer_ranks, strict=True):
            expect(row[None], rank + 1, "an exchange between the replicas")
    if parallel.shards > 1:
        parallel.all_reduce(own)
        expect(
            own, sum(range(first + 1, first + parallel.shards + 1)), "an all-reduce of this stage"
        )
