"""The interface that every way of running a forward pass has."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

Forward = Callable[[int], Tensor]
"""Runs the model on the first so many tokens of the input buffers."""


class Graphs(Protocol):
    def padded(self, tokens: int) -> int:
        """How many rows of the input buffers a step of `tokens` tokens will read."""

    def run(self, tokens: int) -> Tensor:
        """The hidden states, in at least `tokens` rows. They last until the next run."""


class Eager:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def padded(self, tokens: int) -> int:
        return tokens

    def run(self, tokens: int) -> Tensor:
        return self._forward(tokens)
