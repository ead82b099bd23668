"""The server's place in a trainer's group, which a process of its own takes.

Gloo aborts a process that is sent more bytes than it expects, and no exception can be caught. So a
sender that breaks the protocol ends only this child. Tensors arrive in memory that both share.
"""

import math
import mmap
import os
from contextlib import closing
from datetime import timedelta

import torch
from msgspec import Struct, msgpack
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from octavo.core.system.channel import Channel
from octavo.core.system.processes import Child, join_parent
from octavo.frontend.transfer.group import WeightGroup


class Join(Struct, tag=True):
    """The order to leave any group, and to join the one that meets at this address."""

    address: str
    port: int
    rank: int
    size: int
    device: str
    seconds: float


class _Receive(Struct, tag=True):
    """The order to receive a tensor into the file with this descriptor."""

    file: int
    nbytes: int


class Member:
    """The parent's side. Its calls block, and raise `RuntimeError` if the child fails or ends."""

    def __init__(self) -> None:
        self._file = os.memfd_create("octavo-weights")
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._child = Child(__name__, files=[self._file])
        self._channel = Channel(self._child.socket)
        self.is_alive = True
        self._answer()  # It has imported torch, which must not count against a trainer's time.

    def join(self, group: Join) -> None:
        self._run(group)

    def receive(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        """The next tensor that is broadcast. The one after it takes the same memory."""
        nbytes = math.prod(shape) * dtype.itemsize
        self._run(_Receive(self._file, nbytes))
        if nbytes > len(self._memory):
            self._memory = _mapped(self._file, nbytes)
        return self._memory[:nbytes].view(dtype).view(shape)

    def close(self) -> None:
        """End the child, and with it any call that waits on another thread."""
        self.is_alive = False
        self._child.end(patience=0)
        self._channel.close()
        os.close(self._file)

    def _run(self, order: Join | _Receive) -> None:
        self._channel.send(msgpack.encode(order))
        self._answer()

    def _answer(self) -> None:
        if (answer := self._channel.receive()) is None:
            self.is_alive = False
            raise RuntimeError(
                f"the receiving process {self._child.end()}, as happens if a tensor does not "
                f"follow its number of bytes"
            )
        if error := msgpack.decode(answer):
            raise RuntimeError(error)


def main() -> None:
    group, memory = None, torch.empty(0, dtype=torch.uint8)
    with closing(join_parent()) as channel:
        channel.send(msgpack.encode(None))
        while message := channel.receive():
            order, answer = msgpack.decode(message, type=Join | _Receive), None
            try:
                if isinstance(order, Join):
                    group = None
                    group = _joined(order)
                else:
                    assert group
                    if order.nbytes > len(memory):
                        os.ftruncate(order.file, order.nbytes)
                        memory = _mapped(order.file, order.nbytes)
                    _fill(memory[: order.nbytes], group)
            except (RuntimeError, OSError) as error:
                group, answer = None, str(error) or repr(error)
            channel.send(msgpack.encode(answer))


def _joined(order: Join) -> WeightGroup:
    store = TCPStore(order.address, order.port, timeout=timedelta(seconds=order.seconds))
    return WeightGroup(store, order.rank, order.size, torch.device(order.device), order.seconds)


def _fill(memory: Tensor, group: WeightGroup) -> None:
    if group.device == memory.device:
        group.broadcast(memory)
    else:
        group.broadcast(on_device := torch.empty_like(memory, device=group.device))
        memory.copy_(on_device)


def _mapped(file: int, nbytes: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(file, nbytes), dtype=torch.uint8)
