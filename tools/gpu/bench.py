"""The device that workloads run on: a GPU at real sizes, or the emulator at toy ones."""

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass
class Bench:
    """A GPU or the emulator, with methods that make tensors and time functions there."""

    rehearsal: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.rehearsal else "cuda")

    @contextmanager
    def selected(self) -> Iterator["Bench"]:
        if self.rehearsal:
            from tests.emulator import SM_90, cudnn

            with SM_90.selected(), cudnn.standing_in(32):
                yield self
        elif torch.cuda.is_available():
            yield self
        else:
            sys.exit("torch finds no GPU; --rehearse runs on the emulator")

    def size(self, real: T, toy: T) -> T:
        return toy if self.rehearsal else real

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device)

    def ints(self, values: Any) -> Tensor:
        return torch.as_tensor(values).to(self.device, torch.int32)

    def graph(self, function: Callable[[], T]) -> Callable[[], T]:
        """A function that replays this one's launches, and gives the same tensors each time."""
        if self.rehearsal:
            return function
        function()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = function()

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def seconds(self, function: Callable[[], object], calls: int = 5) -> float:
        """The median time of a call, replayed from a graph so that Python is not in it."""
        if self.rehearsal:
            return wall_seconds(function)

        def repeat() -> None:
            for _ in range(calls):
                function()

        replay = self.graph(repeat)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        for mark in marks:  # The first replay also uploads the graph, and is not timed.
            replay()
            mark.record()
        marks[-1].synchronize()
        return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / calls / 1e3

    @cached_property
    def copy_rate(self) -> float:
        """Bytes a second, read plus written."""
        source, target = self.random(2, self.size(1 << 29, 1 << 10))
        return 2 * source.nbytes / self.seconds(lambda: target.copy_(source))

    @cached_property
    def matmul_rate(self) -> float:
        """Operations a second, in bfloat16."""
        a, b = self.random(2, self.size(8192, 32), self.size(8192, 32))
        return 2 * len(a) ** 3 / self.seconds(lambda: a @ b.T)


def wall_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
