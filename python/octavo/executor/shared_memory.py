"""How CPU ranks on one machine come to share memory.

A group's first rank makes a file that lies in no folder, and the others open it through that rank's
entry in /proc, as only its own user may. So it takes no room in /dev/shm, and goes with the last
rank, however they end.
"""

import math
import mmap
import os
import secrets
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from msgspec import msgpack
from torch import Tensor

from octavo.layers.collectives import ParallelState, SharedGroups
from octavo.ops.runtime.native import _C
from octavo.ops.shared_group import SharedGroup, memory_shape, shared_group

_Offer = tuple[int, int, str]
"""The process that has a file open, its descriptor there, and its name."""


def join_shared_groups(
    parallel: ParallelState, addresses: Sequence[str], store: Any, timeout: float
) -> SharedGroups:
    """The groups of this rank whose members can all map one file. Every rank must call this.

    `addresses` has each rank's, and `store` is the key-value store at which they have met.
    """
    rank, stage_size = parallel.rank, parallel.stage_size

    def join(ranks: Sequence[int], *, sends: bool) -> SharedGroup | None:
        if len(ranks) == 1 or ranks[0] < 0 or ranks[-1] >= len(addresses):
            return None
        if len({addresses[each] for each in ranks}) > 1:
            return None
        memory = _map_together(ranks, rank, memory_shape(len(ranks), sends=sends), store)
        return None if memory is None else shared_group(memory, ranks.index(rank), timeout)

    return SharedGroups(
        stage=join(parallel.shard_ranks, sends=False),
        peers=join(parallel.peer_ranks, sends=False),
        previous=join((rank - stage_size, rank), sends=True),
        next=join((rank, rank + stage_size), sends=True),
    )


def _map_together(
    ranks: Sequence[int], rank: int, shape: tuple[int, ...], store: Any
) -> Tensor | None:
    """Zeroed floats that all the ranks see. None for all if one cannot, as from a container."""
    key, size = f"shared/{ranks[0]}-{ranks[-1]}", math.prod(shape) * torch.float32.itemsize
    mapping = None
    with ExitStack() as until_all_have_tried:
        if rank == ranks[0]:
            store.set(key, msgpack.encode(_offer(size, until_all_have_tried)))
        if offer := msgpack.decode(store.get(key), type=_Offer | None):
            with suppress(OSError):
                mapping = _accept(offer, size)
        store.set(f"{key}/{rank}", b"no" if mapping is None else b"yes")
        answers = {store.get(f"{key}/{each}") for each in ranks}
    return (
        torch.frombuffer(mapping, dtype=torch.float32).view(shape) if answers == {b"yes"} else None
    )


def _offer(size: int, cleanup: ExitStack) -> _Offer | None:
    name = f"octavo-{secrets.token_hex(16)}"
    with suppress(OSError):
        descriptor = _C.memfd_create(name)
        cleanup.callback(os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        return os.getpid(), descriptor, name
    return None


def _accept(offer: _Offer, size: int) -> mmap.mmap | None:
    process, descriptor, name = offer
    path = Path(f"/proc/{process}/fd/{descriptor}")
    # In another container, that number is some other process.
    if str(path.readlink()) != f"/memfd:{name} (deleted)" or path.stat().st_uid != os.geteuid():
        return None
    with path.open("r+b") as file:
        return mmap.mmap(file.fileno(), size)
