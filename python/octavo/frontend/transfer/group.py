"""The process group in which a trainer broadcasts its weights.

It stands apart from torch's default group, which is the trainer's own. Only the sizes and bytes of
tensors pass through it: their names, types and shapes go as JSON over HTTP.
"""

import os
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed


class WeightGroup:
    """One member's end of the group: Gloo on a CPU, and NCCL on a GPU. Rank 0 sends.

    Making it waits for all the members. That and each broadcast fail after `seconds`.
    """

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, seconds: float
    ) -> None:
        self.device, self._timeout = device, timedelta(seconds=seconds)
        self._store = store  # Rank 0's is the server at which the others meet.
        library: Any = distributed
        if device.type == "cuda":
            # By default a watchdog ends the whole process when a peer is lost.
            os.environ.setdefault("TORCH_NCCL_BLOCKING_WAIT", "1")
            options = library.ProcessGroupNCCL.Options()
            options._timeout = self._timeout
            self._group = library.ProcessGroupNCCL(store, rank, size, options)
        else:
            # Left alone, Gloo listens wherever the host's name points.
            options = library.ProcessGroupGloo._Options()
            options._timeout = self._timeout
            options._devices = [library.ProcessGroupGloo.create_device(address_toward(store.host))]
            self._group = library.ProcessGroupGloo(store, rank, size, options)

    def broadcast(self, tensor: Tensor) -> None:
        """Send or fill a contiguous tensor on `device`.

        Its size goes first: Gloo would take too few bytes in silence, and abort for too many.
        """
        size = torch.tensor([tensor.nbytes], device=self.device)
        self._group.broadcast(size, 0).wait(self._timeout)
        if int(size) != tensor.nbytes:
            raise RuntimeError(f"{int(size)} bytes were sent, but its shape has {tensor.nbytes}")
        if tensor.nbytes:
            self._group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait(self._timeout)


def address_toward(host: str) -> str:
    """The address of this machine from which it reaches `host`. No packet is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
