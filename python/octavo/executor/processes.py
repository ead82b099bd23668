"""Ranks as child processes, which talk over loopback only."""

import socket

import torch

from octavo.core.options import EngineOptions
from octavo.core.system.processes import Child
from octavo.core.validation import InvalidValue
from octavo.executor.wire import Placement
from octavo.runner.device import resolve_device


class Processes:
    """A `Launcher` that starts each rank as a child of this process."""

    def __init__(self, options: EngineOptions, replica: int) -> None:
        parallel, host = options.parallel, socket.gethostname()
        if parallel.master_addr not in (None, "127.0.0.1", "localhost"):
            raise InvalidValue(
                "mp listens on loopback only; leave it out, or use ray", "master_addr"
            )
        ranks, device = parallel.world_size, resolve_device(options.device.device)
        everyone = parallel.all_ranks
        check_gpus(device, everyone)
        self.placements = [
            Placement(host, "127.0.0.1", str(device), replica * ranks + r) for r in range(ranks)
        ]
        places = [each.device_offset if device.type == "cpu" else None for each in self.placements]
        self._children = [Child("octavo.executor.worker", everyone, place) for place in places]
        self.sockets = [child.socket for child in self._children]

    def cause_of_death(self, rank: int) -> str:
        return f"its process {self._children[rank].end()}"

    def close(self) -> None:
        for child in self._children:
            child.end(patience=0)


def check_gpus(device: torch.device, ranks: int) -> None:
    """Refuse more ranks than this machine has GPUs, counting from `device`."""
    if device.type == "cuda" and (found := torch.cuda.device_count() - device.index) < ranks:
        raise InvalidValue(
            f"{ranks} ranks need as many GPUs, and this machine has {found}. For several "
            f"nodes, pip install 'octavo[ray]' and run `ray start` on each: see "
            f"docs/guide/distributed.md",
            "tensor_parallel_size",
        )
