"""The interface that every way of running a forward pass has."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from octavo.layers.base import Extent

Forward = Callable[[Extent], Tensor]
"""A function that runs the model on as much of the input buffers as the extent covers."""


class Graphs(Protocol):
    """A way to run the forward pass of each step."""

    def padded(self, step: Extent) -> int:
        """How many rows of the input buffers a step will read."""

    def run(self, step: Extent) -> Tensor:
        """The hidden states, in at least `step.tokens` rows. They last until the next run."""


class Eager:
    """No graphs: every step runs the model's Python code."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def padded(self, step: Extent) -> int:
        return step.tokens

    def run(self, step: Extent) -> Tensor:
        return self._forward(step)
