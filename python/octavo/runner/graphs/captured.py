"""Graphs on a GPU: one CUDA (or HIP) graph for each bucket of token counts."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from octavo.layers.base import Extent
from octavo.ops.runtime import fallbacks
from octavo.runner.graphs.base import Forward

# Padding is nearly free while reading the weights takes longer than the arithmetic. Beyond the
# last bucket, a step takes the GPU longer than it takes Python to launch.
BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))
_MOST_FAILURES = 3

Replay = Callable[[], Tensor]

_logger = logging.getLogger("octavo")


def bucket_of(tokens: int, most: int) -> int | None:
    """The rows of the graph for so many tokens, if there is one. No step has more than `most`."""
    return min(BUCKETS[bisect_left(BUCKETS, tokens)], most) if tokens <= BUCKETS[-1] else None


class GraphPool:
    """The stream on which graphs are captured, and their memory. Only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory = torch.cuda.graph_pool_handle()

    def warm_up(self, function: Replay) -> Tensor:
        """Run a function for real. cuBLAS sets up on first use, which a capture forbids."""
        with self._on_own_stream():
            return function()

    def capture(self, function: Replay) -> Replay:
        """Record a function's launches, and run none of them."""
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which would wait for the device and empty the allocator's cache.
        with self._on_own_stream():
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def abandon(self) -> None:
        """Clean up after a failed capture, once every graph of this pool has been dropped."""
        # A `capture_end` that raises leaves torch's allocator recording into the pool.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._memory)
            torch._C._cuda_releasePool(self._device.index, self._memory)
        # It also leaves torch's random generator unusable, until some capture ends well. This one
        # first waits for the device and empties the allocator's cache.
        stream, scratch = torch.cuda.Stream(self._device), torch.empty(1, device=self._device)
        capture = torch.cuda.graph(torch.cuda.CUDAGraph(), None, stream, "thread_local")
        with torch.cuda.device(self._device), capture:
            scratch.zero_()

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)


class Captured:
    """A GPU's graphs. Each step runs as the graph of its bucket, captured when first needed.

    A bucket has a graph for pure decoding, which launches no prefill kernel, and one for any mix.
    Whether or not it has a graph, a step is padded to its bucket and runs exactly once. So ranks
    stay in step in their collectives, even if a capture fails on only one of them.
    """

    def __init__(
        self, forward: Forward, largest: Extent, new_pool: Callable[[], GraphPool]
    ) -> None:
        self._forward = forward
        self._largest = largest
        self._new_pool = new_pool
        self._pool = new_pool()
        self._graphs: dict[Extent, Replay] = {}
        self._failed: set[Extent] = set()

    def padded(self, step: Extent) -> int:
        return (self._bucket(step) or step).tokens

    def run(self, step: Extent) -> Tensor:
        bucket = self._bucket(step)
        if bucket is None:
            return self._forward(step)
        if replay := self._graphs.get(bucket):
            return replay()
        forward = partial(self._forward, bucket)
        if bucket in self._failed or len(self._failed) >= _MOST_FAILURES or fallbacks.in_torch():
            return forward()
        output = self._pool.warm_up(forward)
        try:
            self._graphs[bucket] = self._pool.capture(forward)
        except Exception as error:
            self._start_afresh(bucket, error)
        return output

    def _start_afresh(self, bucket: Extent, error: Exception) -> None:
        """Drop all graphs after a failed capture. Destroying the failed one frees its stream's
        cuBLAS workspace, which the others use.
        """
        if not self._failed:
            _logger.warning(
                "Capturing a graph for %d tokens failed (%s). Such steps now run without one, "
                "which is slower and gives the same answers. If memory ran out, lower "
                "gpu_memory_utilization.",
                bucket.tokens,
                str(error.__context__ or error).partition("\n")[0],
            )
        self._failed.add(bucket)
        self._graphs.clear()
        self._pool.abandon()
        self._pool = self._new_pool()

    def _bucket(self, step: Extent) -> Extent | None:
        tokens = bucket_of(max(step.tokens, step.busiest), self._largest.tokens)
        if tokens is None or step.length > self._largest.length:
            return None
        return Extent(tokens, 1 if step.queries == 1 else tokens, self._largest.length)
