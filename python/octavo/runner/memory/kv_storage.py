"""The memory behind the page pool."""

from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from octavo.core.cache_spec import AnyCacheSpec, CachePart
from octavo.core.options import CacheOptions
from octavo.layers.base import CachingLayer
from octavo.models.model import Model
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.device import upload
from octavo.runner.memory.cache_groups import assign_layers, choose_cache_dtype, page_size


class KVStorage:
    """The cache tensors of one model on one device.

    All groups lie over the same memory, so that a page can pass from one to another through the
    pool. Keys only ever lie over keys: a stale key may be NaN, which a stale value must never be.
    """

    def __init__(
        self,
        model: Model,
        groups: tuple[AnyCacheSpec, ...],
        options: CacheOptions,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.dtype = choose_cache_dtype(model, options, dtype)
        self._groups = assign_layers(model, groups)
        self.page_size = page_size(model, options)
        # For each part (keys, values), the group that needs the most of it, and so sizes a page.
        specs = (layer.cache_spec for layers in self._groups for layer in layers)
        parts = max((len(spec.parts) for spec in specs), default=0)
        widest = [max(self._groups, key=partial(self._width, part)) for part in range(parts)]
        self._widths = [self._width(part, layers) for part, layers in enumerate(widest)]
        self._covering = list(dict.fromkeys(layer for layers in widest for layer in layers))
        self._device = device
        self.page_bytes = sum(self._widths) * self.dtype.itemsize
        self.pieces: list[list[Tensor]] = []
        """By group: each tensor of each layer, as `[pages, heads, elements]`."""

    def allocate(self, pages: int) -> None:
        """Give each layer a zeroed cache, in place of any that it has."""
        self.pieces = [[] for _ in self._groups]
        shapes = ([layer.cache_spec.parts for layer in layers] for layers in self._groups)
        if all(len(set(filter(None, ith))) == 1 for ith in zip_longest(*shapes)):
            self._allocate_by_head(pages)
        else:
            self._allocate_by_page(pages)

    def copy_pages(self, pairs: list[int]) -> None:
        """Copy pages, listed as in `StepPlan.copies`."""
        if pairs:
            listed = upload(pairs, self._device).view(-1, 2)
            for layer in self._covering:
                layer.copy_pages(listed)

    def _allocate_by_head(self, pages: int) -> None:
        """The i-th layers of all groups have one shape, and share a tensor. A head's pages lie
        side by side in it, so that consecutive pages read as one stream. The tensors lie one after
        another, so that a page of every layer can be copied at once.
        """
        stacks = list(zip_longest(*self._groups))
        shapes = [next(filter(None, layers)).cache_spec.parts for layers in stacks]
        sizes = [pages * self._in_page(part) for parts in shapes for part in parts]
        if not sizes:
            return
        memory = iter(lazy_zeros([sum(sizes)], self.dtype, self._device).split(sizes))
        for layers, parts in zip(stacks, shapes, strict=True):
            tensors = [
                next(memory).view(part.heads, pages, -1, part.head_size).transpose(0, 1)
                for part in parts
            ]
            for group, layer in enumerate(layers):
                if layer is not None:
                    self._bind(layer, tensors, group)

    def _allocate_by_page(self, pages: int) -> None:
        """Each page is one run of memory for each part, which each group divides in its own way."""
        memory = [lazy_zeros((pages, n), self.dtype, self._device) for n in self._widths]
        for group, layers in enumerate(self._groups):
            for count, layer in enumerate(layers):
                tensors = []
                for i, part in enumerate(layer.cache_spec.parts):
                    own = memory[i].narrow(1, self._width(i, layers[:count]), self._in_page(part))
                    tensors.append(own.view(pages, part.heads, -1, part.head_size))
                self._bind(layer, tensors, group)

    def _bind(self, layer: CachingLayer, tensors: list[Tensor], group: int) -> None:
        layer.bind_cache(tensors, group)
        self.pieces[group] += (tensor.view(*tensor.shape[:2], -1) for tensor in tensors)

    def _width(self, part: int, layers: list[CachingLayer]) -> int:
        """How many numbers a page of these layers has in the part with that index."""
        shapes = (layer.cache_spec.parts for layer in layers)
        return sum(self._in_page(parts[part]) for parts in shapes if part < len(parts))

    def _in_page(self, part: CachePart) -> int:
        return int(part.elements * self.page_size)
