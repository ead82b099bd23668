"""New weights for a loaded model, taken a tensor at a time.

A layer is loaded again once all the tensors that it first read have come, so fusing, sharding,
quantising and packing are those of a start. The result is copied over the layer's old tensors.
"""

import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from re import Pattern
from typing import Any

import torch
from torch import Tensor

from octavo.core.lifecycle import NamedTensor
from octavo.core.validation import InvalidValue
from octavo.layers.base import Layer
from octavo.layers.linear import Linear
from octavo.layers.moe import Experts
from octavo.layers.recurrent import JoinedConv
from octavo.models.model import Model
from octavo.ops import is_gpu
from octavo.ops.runtime.memory import packing_into
from octavo.runner.updates.in_place import (
    holds_floats,
    keep_old_where_unequal,
    loaded_again,
    overwrite,
)
from octavo.weights.checkpoint import Checkpoint, Read
from octavo.weights.formats.base import FLOATS
from octavo.weights.loader import Loader

_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)(\.weight)?")


class WeightUpdates:
    """The updates of one rank's model. `open_weights` gives the loader that it started with."""

    def __init__(self, model: Model, open_weights: Callable[[], Loader]) -> None:
        self._model, self._open_weights = model, open_weights
        self._waiting: dict[str, Tensor] = {}  # For the other tensors of their layers.
        self._small: dict[str, Tensor] = {}  # The newest of those that are not packed.
        self._borrowed: set[str] = set()
        self._gone: set[str] = set()  # Those whose values the checkpoint no longer gives.
        self._due: dict[Layer, set[str]] = {}  # What each layer that has been touched still lacks.
        self.moved = False
        """Whether a weight has a new address, so that graphs must be made again."""

    def load(self, given: NamedTensor) -> bool:
        """Take a tensor, or return False if the model has no place for it."""
        name, tensor = self._respelled(given.name), _tensor_of(given)
        parts = list(self._parts(given.name, name, tensor))
        for part, values in parts:
            self._waiting[part] = values
            if isinstance(given.data, Tensor):
                self._borrowed.add(part)
            for layer in self._readers[part]:
                due = self._due.setdefault(layer, set(self._model.sources[layer]))
                due.discard(part)
                if not due:
                    self._reload(layer)
        return bool(parts) or self._model.ignored_tensors.search(name) is not None

    def keep_waiting(self) -> None:
        """Copy the tensors that wait, since their owner may now change them."""
        for name in self._borrowed & self._waiting.keys():
            self._waiting[name] = self._waiting[name].clone()
        self._borrowed.clear()

    def commit(self) -> None:
        """Load the layers of which only some tensors came, and keep what they have of the rest."""
        for layer, due in list(self._due.items()):
            if due.isdisjoint(self._gone):
                self._reload(layer)
            elif holds_floats(layer):
                self._patch(layer)
        if lacking := sorted(name for due in self._due.values() for name in due & self._gone):
            raise InvalidValue(
                f"{len(lacking)} of the weights must still be given to load_weights, such as "
                f"{lacking[0]}: they were discarded in sleep, or are quantised together with "
                f"weights that came"
            )

    def discard(self) -> None:
        """Free the matrices, each of which must then be given again. The rest is small."""
        for layer, names in self._model.sources.items():
            if isinstance(layer, Linear | Experts):
                vars(layer).pop("packed", None)
                self._due[layer] = set(names)
                self._gone.update(names)
        self._waiting.clear()

    @cached_property
    def _readers(self) -> dict[str, list[Layer]]:
        readers = defaultdict(list)
        for layer, names in self._model.sources.items():
            for name in names:
                readers[name].append(layer)
        return dict(readers)

    @cached_property
    def _experts(self) -> dict[str, Experts]:
        return {layer.name: layer for layer in self._model.sources if isinstance(layer, Experts)}

    @cached_property
    def _joined(self) -> dict[str, JoinedConv]:
        layers = (layer for layer in self._model.sources if isinstance(layer, JoinedConv))
        return {f"{layer.name}.weight": layer for layer in layers}

    @cached_property
    def _original(self) -> Loader:
        return self._open_weights()

    def _respelled(self, name: str) -> str:
        model = self._model
        for pattern, spelling in model.respelled.items():
            name = re.sub(pattern, spelling, name)
        if name not in self._readers and model.base_prefix + name in self._readers:
            return model.base_prefix + name
        pair = model.tied or model.stand_in
        return pair[0] if pair and name == pair[1] and name not in self._readers else name

    def _parts(self, given: str, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """What the layers read of a tensor: itself, or the parts of it that were stored apart."""
        stack = _STACK.fullmatch(name)
        if stack and f"{stack[1]}.{stack[2]}.weight" in self._readers:
            name = f"{stack[1]}.{stack[2]}.weight"
        if name in self._readers:
            _check(given, tensor, self._model.sources[self._readers[name][0]][name])
            yield name, tensor
        elif conv := self._joined.get(name):
            third = self._model.sources[conv][conv.thirds[0]]
            _check(given, tensor, third._replace(shape=(conv.channels, 1, conv.taps)))
            yield from zip(conv.thirds, tensor.chunk(3), strict=True)
        elif stack and (experts := self._experts.get(stack[1])):
            matrices = ["gate_proj", "up_proj"] if stack[2] == "gate_up_proj" else [stack[2]]
            sources = self._model.sources[experts]
            first = sources.get(f"{stack[1]}.{experts.held[0]}.{matrices[0]}.weight")
            if first is None:
                return
            rows, columns = first.shape
            shape = experts.count, rows * len(matrices), columns
            if tensor.dim() == 3 and experts.stacking.transposed:
                tensor = tensor.mT
            _check(given, tensor, first._replace(shape=shape))
            for index in experts.held:
                expert = tensor[index]
                if experts.stacking.interleaved and len(matrices) == 2:
                    halves: tuple[Tensor, ...] = expert[0::2], expert[1::2]
                else:
                    halves = expert.split(rows)
                for matrix, half in zip(matrices, halves, strict=True):
                    yield f"{stack[1]}.{index}.{matrix}.weight", half

    def _reload(self, layer: Layer) -> None:
        is_plain = isinstance(layer, Linear) and holds_floats(layer)
        with packing_into(vars(layer)["packed"].tensors()[0] if is_plain else None):
            attributes = self._loaded(layer, {})
        self._put(layer, attributes)

    def _patch(self, layer: Layer) -> None:
        """Load a layer of plain floats twice, with zeros and with ones for what has not come."""
        sources = {name: self._model.sources[layer][name] for name in self._due[layer]}
        with_zeros, with_ones = (
            self._loaded(layer, {n: fill(r.shape, dtype=r.dtype) for n, r in sources.items()})
            for fill in (torch.zeros, torch.ones)
        )
        keep_old_where_unequal(layer, with_zeros, with_ones)
        self._put(layer, with_zeros)

    def _loaded(self, layer: Layer, others: dict[str, Tensor]) -> dict[str, Any]:
        overlay = _Overlay(ChainMap(others, self._waiting, self._small), self._original.checkpoint)
        return loaded_again(layer, replace(self._original, checkpoint=overlay))

    def _put(self, layer: Layer, attributes: dict[str, Any]) -> None:
        if not overwrite(layer, attributes):
            # A GPU keeps a dense matrix as it comes, and that must not be the trainer's own.
            on_gpu = is_gpu(self._original.device)
            vars(layer).update(deepcopy(attributes) if on_gpu else attributes)
            self.moved = True
        del self._due[layer]
        sources = self._model.sources[layer]
        for name in sources.keys() & self._waiting.keys():
            if isinstance(layer, Linear | Experts):
                self._gone.add(name)
            elif len(sources) > 1:
                self._small[name] = self._waiting[name].clone()
            if not any(reader in self._due for reader in self._readers[name]):
                del self._waiting[name]


class _Overlay(Checkpoint):
    """A checkpoint with some of its tensors replaced."""

    def __init__(self, tensors: Mapping[str, Tensor], original: Checkpoint) -> None:
        self._tensors, self._original = tensors, original

    def read(self, name: str, *shape: int) -> Tensor:
        return self._tensors[name] if name in self._tensors else self._original.read(name, *shape)

    def has(self, name: str) -> bool:
        return name in self._tensors or self._original.has(name)

    def peek(self, name: str) -> Tensor | None:
        return self._tensors[name] if name in self._tensors else self._original.peek(name)

    def check_all_read(self, ignored: Pattern[str]) -> None:
        pass


def _tensor_of(given: NamedTensor) -> Tensor:
    if isinstance(given.data, Tensor):
        return given.data
    data = bytearray(given.data)
    values = (
        torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
    )
    return values.view(getattr(torch, given.dtype)).view(given.shape)


def _check(name: str, tensor: Tensor, read: Read) -> None:
    if tensor.shape != read.shape:
        raise InvalidValue(
            f"{name} must have the shape {list(read.shape)}, not {list(tensor.shape)}"
        )
    if tensor.dtype != read.dtype and not {tensor.dtype, read.dtype} <= set(FLOATS):
        raise InvalidValue(f"{name} must be {read.dtype}, as in the checkpoint, not {tensor.dtype}")
