"""A view of one expert in a checkpoint that stacks all the experts' tensors on a first axis."""

from re import Pattern
from typing import NamedTuple

from torch import Tensor

from octavo.weights.checkpoint import Checkpoint


class Stacking(NamedTuple):
    """How a family lays out each expert's matrices in their stack."""

    transposed: bool = False
    """Whether those of floats are `[in, out]`."""
    interleaved: bool = False
    """Whether the gate's rows and the up projection's alternate. Their biases then do too."""


class Unstacked(Checkpoint):
    """A checkpoint of entry `index` of `count` in each tensor, so formats need not know stacks."""

    def __init__(self, stacks: Checkpoint, count: int, index: int) -> None:
        self._stacks = stacks
        self._count = count
        self._index = index

    def read(self, name: str, *shape: int) -> Tensor:
        stack = self._stacks.peek(name)
        # Qwen3-VL stores its matrices `[in, out]`. As in transformers, only the shape tells.
        if stack is not None and shape != stack.shape[1:] == shape[::-1]:
            return self._stacks.read(name, *stack.shape)[self._index].T
        return self._stacks.read(name, self._count, *shape)[self._index]

    def peek(self, name: str) -> Tensor | None:
        stack = self._stacks.peek(name)
        # One of another length is refused when it is read.
        return stack if stack is None or stack.shape[:1] != (self._count,) else stack[self._index]

    def check_all_read(self, ignored: Pattern[str]) -> None:
        self._stacks.check_all_read(ignored)
