"""Collectives between the CPU ranks of one machine. `csrc/cpu/shared_group.h` describes them."""

from typing import Protocol

from torch import Tensor

from octavo.ops.runtime.native import _C

_SLOT = 1 << 15  # In floats. A rank's two slots and its peer's fit in an L2 cache.


class SharedGroup(Protocol):
    """One rank's view of a group. Tensors are contiguous float32, with a row for each token.

    These are native ops, so a recorded graph replays them without Python.
    """

    def all_reduce(self, x: Tensor, /) -> None:
        """Replace `x` with its sum over the ranks, added in their order."""

    def all_gather(self, out: Tensor, x: Tensor, /) -> None:
        """Fill `out`, which is `[ranks, *x.shape]`, with every rank's `x`."""

    def all_to_all(self, out: Tensor, x: Tensor, /) -> None:
        """Send row `r` of `x` to rank `r`, and fill row `r` of `out` from it."""

    def send(self, x: Tensor, /) -> None:
        """Pass `x` from the first rank of a pair to the second."""

    def receive(self, x: Tensor, /) -> None: ...


def memory_shape(ranks: int, *, sends: bool) -> tuple[int, int, int]:
    """The shape of a group's memory. A pair that `sends` has room for the sender to run ahead."""
    return ranks, 1 + (64 if sends else 2), _SLOT


def shared_group(memory: Tensor, rank: int, timeout: float) -> SharedGroup:
    """Join a group over zeroed float32 `memory`. A wait of `timeout` seconds raises."""
    return _C.SharedGroup(memory, rank, timeout)
