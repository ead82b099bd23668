"""How ranks find each other, and test their connections."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import timedelta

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
        shards, stages = options.tensor_parallel_size, options.pipeline_parallel_size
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
            members = [list(range(stage * shards, (stage + 1) * shards)) for stage in range(stages)]
            groups = [distributed.new_group(ranks, timeout=timeout) for ranks in members]
        parallel = ParallelState(self._rank, shards, stages, groups[self._rank // shards])
        if not on_gpu:
            shared = join_shared_groups(parallel, self._addresses, store, timeout.total_seconds())
            parallel = replace(parallel, shared=shared)
        _test_collectives(parallel, device)
        return parallel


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
    expect(
        everyone, sum(range(parallel.shards * parallel.stages + 1)), "an all-reduce of all ranks"
    )
    if parallel.stage > 0:
        parallel.receive_from_previous_stage(everyone)
        expect(everyone, parallel.rank - parallel.shards + 1, "the stage before this one")
    if parallel.stage < parallel.stages - 1:
        parallel.send_to_next_stage(own)
    if parallel.shards > 1:
        parallel.all_reduce(own)
        expect(
            own, sum(range(first + 1, first + parallel.shards + 1)), "an all-reduce of this stage"
        )
