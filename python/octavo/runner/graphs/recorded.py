"""Graphs on a CPU: a list of native ops, replayed in C++ as one parallel region.

A callback, such as a collective, ends one region and begins the next.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.layers.base import Extent
from octavo.ops.runtime.callbacks import Callback, recorder
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C
from octavo.runner.graphs.base import Forward


class Recorded:
    """A CPU's graph. Kernels read the token count from memory, so one serves steps of any size."""

    def __init__(self, forward: Forward, largest: Extent) -> None:
        self._forward = forward
        self._largest = largest
        self._graph: _Graph | None = None

    def padded(self, step: Extent) -> int:
        return step.tokens

    def run(self, step: Extent) -> Tensor:
        if self._graph is None:
            self._graph = _Graph(self._forward, self._largest)
        for replay in self._graph.parts:
            replay(step.tokens)
        return self._graph.output


class _Graph:
    """One recorded forward pass: runs of native ops, and the callbacks between them."""

    def __init__(self, forward: Forward, extent: Extent) -> None:
        self.parts: list[Callable[[int], None]] = []
        """Each is called with the number of tokens."""
        self._buffers = _Buffers()
        token = recorder.set(self._add_callback)
        try:
            self._begin_region()
            with self._buffers:
                self.output = forward(extent)
        finally:
            self._recording.stop()
            recorder.reset(token)

    def _begin_region(self) -> None:
        self._recording = _C.Recording()
        self._recording.start()
        self.parts.append(self._recording.replay)

    def _add_callback(self, function: Callback, tensors: tuple[Tensor, ...]) -> None:
        self._recording.stop()
        aliases = list(map(self._buffers.alias, tensors))
        self.parts.append(lambda tokens: function(*(each[:tokens] for each in aliases)))
        self._begin_region()


class _Buffers(TorchDispatchMode):
    """The memory of a recording's activations. It also refuses ops that a replay would miss.

    `torch.empty` leases a block, which is free for the next request of its size once the tensor
    and its views are gone. So all layers work in the same few blocks, which stay in the cache.
    """

    def __init__(self) -> None:
        super().__init__()
        self._free: dict[int, list[Tensor]] = defaultdict(list)
        self._blocks: dict[int, Tensor] = {}  # By address.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing here is compiled, and importing dynamo takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format:
            return self._lease(args[0], kwargs.get("dtype") or torch.float32)
        if func.is_view:
            result = func(*args, **kwargs)
            view = result[0] if isinstance(result, list) else result
            # `reshape` and the like count as views, but copy when they must.
            if view.untyped_storage().data_ptr() == args[0].untyped_storage().data_ptr():
                return result
        raise RuntimeError(
            f"the model calls {func}, which a recorded graph would not repeat. Use octavo.ops, "
            f"views and torch.empty in a forward pass, or pass enforce_eager=True."
        )

    def alias(self, tensor: Tensor) -> Tensor:
        """The same memory, in a tensor that does not keep its lease from ending."""
        if (block := self._blocks.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor
        start = block.storage_offset() // tensor.itemsize + tensor.storage_offset()
        return block.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), start)

    def _lease(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        free = self._free[size]
        block = free.pop() if free else streamed_zeros((size,), torch.uint8)
        self._blocks[block.data_ptr()] = block
        lease = block.numpy()  # A new object each time, which the tensor's storage keeps alive.
        weakref.finalize(lease, free.append, block)
        return torch.frombuffer(lease, dtype=dtype).view(shape)
