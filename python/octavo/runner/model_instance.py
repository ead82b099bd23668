"""A model on a device, with its cache, its input buffers and its graphs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from octavo import ops
from octavo.core.cache_spec import AnyCacheSpec
from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.layers.attention import PagedAttention
from octavo.layers.attention_backends import Needs, choose_backend
from octavo.layers.base import Batch, Extent
from octavo.layers.moe import Experts
from octavo.layers.rows import RowAttention
from octavo.models.model import Model
from octavo.ops.runtime.devices import activation_dtype
from octavo.runner import invariance
from octavo.runner.forward_pass import ForwardPass
from octavo.runner.graphs import Captured, Eager, Forward, GraphPool, Graphs, Recorded
from octavo.runner.inputs import InputBuffers
from octavo.runner.kernel_check import KernelCheck
from octavo.runner.level_check import check_cpu_level
from octavo.runner.memory.kv_storage import KVStorage
from octavo.runner.memory.state_storage import StateStorage
from octavo.runner.sequence_table import SequenceTable
from octavo.weights.loader import Loader
from octavo.weights.repository import Repository


class ModelInstance:
    """A model with its KV cache, recurrent states and graphs on one device.

    It takes no memory until `load`. Call that, then `connect`, then `allocate_cache`, then `run`.
    """

    def __init__(
        self,
        model: Model,
        groups: tuple[AnyCacheSpec, ...],
        repository: Repository,
        options: EngineOptions,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.model = model
        self.storage = KVStorage(model, groups, options.cache, dtype, device)
        self.states = StateStorage(model, device)
        self.weight_bytes = model.weight_bytes(dtype, device)
        attention = [layer for layer in model.layers() if isinstance(layer, PagedAttention)]
        cache = self.storage.dtype, self.storage.page_size, device
        needs = [Needs(x.head_size, *cache, x.has_sinks, x.bidirectional_spans) for x in attention]
        over_rows = (layer for layer in model.layers() if isinstance(layer, RowAttention))
        needs += (Needs(layer.width, *cache, rows=True) for layer in over_rows)
        backend = choose_backend(options.device.attention_backend, needs)
        for layer in attention:
            layer.backend = backend
        self.attention_backend = backend.name
        self._invariant = options.device.batch_invariant
        if self._invariant:
            invariance.check_model(model, backend.name)
        self._eager = options.device.enforce_eager or not (backend.replayable and model.recordable)
        self.captures = ops.is_gpu(device) and not self._eager
        """Whether small steps are padded, to run as a GPU's graphs."""
        self._longest_captured = options.device.max_seq_len_to_capture
        self._source = repository, dtype, device
        self.device, self.activation_dtype = device, activation_dtype(dtype, device)
        self._has_cache = False
        self._check_kernels = KernelCheck(device, dtype, self.storage.dtype, self.storage.page_size)

    def load(self, rank: int) -> None:
        """Load the weights. Also check the kernels that will run on them."""
        if self._has_cache:  # Loading needs its room.
            self.allocate_cache(1, 1)
        if not ops.is_gpu(self.device):
            check_cpu_level()
        loader = self.open_weights(rank)
        self.weight_files = loader.checkpoint.paths
        self.model.load(loader)
        del loader
        if ops.is_gpu(self.device):
            while self._check_kernels(self.model.layers()):
                self.model.load(self.open_weights(rank))
            if self._invariant:
                invariance.check_kernels()

    def open_weights(self, rank: int) -> Loader:
        return self.model.open_weights(*self._source, rank)

    def connect(
        self, limits: Limits, table: SequenceTable, run: Callable[[Batch], Tensor] | None = None
    ) -> None:
        """Allocate the input buffers. `run`, if given, replaces the model's own forward pass."""
        self._passes: list[ForwardPass] = []
        main = self.add_pass(limits, table, run or self.model)
        self.run, self.padded, self.profile_run = main.run, main.padded, main.profile_run

    def add_pass(
        self, limits: Limits, table: SequenceTable, run: Callable[[Batch], Tensor]
    ) -> ForwardPass:
        """Another way through the model or a part of it, with buffers and graphs of its own."""
        inputs = InputBuffers(limits, table, self.device)
        experts = [layer for layer in self.model.layers() if isinstance(layer, Experts)]

        def function(batch: Batch) -> Tensor:
            for layer in experts if self.captures else ():
                layer.num_tokens = inputs.num_tokens
            return run(batch)

        largest = Extent(limits.max_step_tokens, limits.max_step_tokens, limits.max_length)
        self._passes.append(ForwardPass(function, inputs, largest, self._new_graphs))
        return self._passes[-1]

    def allocate_cache(self, pages: int, slots: int) -> None:
        """Allocate an empty cache, and drop the graphs that point at the old one."""
        self.drop_graphs()
        self.storage.allocate(pages)
        self.states.allocate(slots)
        self._has_cache = True

    def drop_graphs(self) -> None:
        for each in self._passes:
            each.drop_graphs()

    def _new_graphs(self, forward: Forward, largest: Extent) -> Graphs:
        if self._eager:
            return Eager(forward)
        if not ops.is_gpu(self.device):
            return Recorded(forward, largest)
        captured = largest._replace(length=self._longest_captured or largest.length)
        return Captured(forward, captured, partial(GraphPool, self.device))
