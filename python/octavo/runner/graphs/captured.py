"""Graphs on a GPU: one CUDA (or HIP) graph for each bucket of token counts."""

from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from octavo.layers.base import Extent
from octavo.runner.graphs.base import Forward

# Padding is nearly free while reading the weights takes longer than the arithmetic. Beyond the
# last bucket, a step takes the GPU longer than it takes Python to launch.
BUCKETS = (1, 2, 4, 8, *range(16, 128, 16), *range(128, 513, 32))

Replay = Callable[[], Tensor]


class Captured:
    """A bucket has a graph for pure decoding, which launches no prefill kernel, and one for any
    mix. Each is captured when a step first needs it.
    """

    def __init__(
        self, forward: Forward, largest: Extent, capture: Callable[[Replay], Replay]
    ) -> None:
        self._forward = forward
        self._largest = largest
        self._capture = capture
        self._graphs: dict[Extent, Replay] = {}

    def padded(self, step: Extent) -> int:
        return (self._bucket(step) or step).tokens

    def run(self, step: Extent) -> Tensor:
        bucket = self._bucket(step)
        if bucket is None:
            return self._forward(step)
        if bucket not in self._graphs:
            self._graphs[bucket] = self._capture(lambda: self._forward(bucket))
        return self._graphs[bucket]()

    def _bucket(self, step: Extent) -> Extent | None:
        if step.tokens > BUCKETS[-1] or step.length > self._largest.length:
            return None
        tokens = min(BUCKETS[bisect_left(BUCKETS, step.tokens)], self._largest.tokens)
        return Extent(tokens, 1 if step.queries == 1 else tokens, self._largest.length)


class CudaCapture:
    """Turns functions into graphs that share one pool of memory, as only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, function: Replay) -> Replay:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        # Not `torch.cuda.graph`, which would wait for the device and empty the allocator's cache.
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            function()  # cuBLAS sets itself up on first use, which a capture forbids.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                output = function()
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
