"""Dividing a model's caching layers into groups, each with a page table of its own.

All groups draw pages from one pool, so each should cache about as many bytes for a token.
"""

import math
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from itertools import count

import torch

from octavo.core.cache_spec import AnyCacheSpec, CrossCache, FullCache
from octavo.core.options import CacheOptions
from octavo.layers.base import CachingLayer
from octavo.layers.pooling import PendingInputs
from octavo.models.model import Model
from octavo.ops.attention import FP8_CACHES
from octavo.weights.repository import LoadError

_LEAST_PAGE = 16


def choose_cache_dtype(model: Model, options: CacheOptions, dtype: torch.dtype) -> torch.dtype:
    """The dtype of the cache's elements. Call it before reading the layers' specs, since the
    inputs of pooling keep the model's `dtype`, and so take more elements of an FP8 cache.
    """
    if options.kv_cache_dtype not in FP8_CACHES:
        return dtype
    for layer in model.layers():
        if isinstance(layer, PendingInputs):
            layer.keep_dtype(dtype)
    return FP8_CACHES[options.kv_cache_dtype]


def page_size(model: Model, options: CacheOptions) -> int:
    """The tokens in a page, which holds whole entries."""
    least = math.lcm(_LEAST_PAGE, *_ratios(model))
    if options.block_size and options.block_size % least:
        raise LoadError(
            f"this model pools {max(_ratios(model))} tokens into one cached entry, so "
            f"block_size={options.block_size} must be a multiple of {least}; leave it out"
        )
    return options.block_size or least


def plan_groups(model: Model) -> tuple[AnyCacheSpec, ...]:
    """The kind of each group, with those of cross-attention last."""
    specs = [layer.cache_spec for layer in _caching_layers(model)]
    if not specs:  # Pages of no size still give a prefix its name, and a draft model its table.
        return (FullCache(),)
    if max(_ratios(model)) > 1:
        return _around_pooled(_caching_layers(model))
    elements: Counter[AnyCacheSpec] = Counter()
    for spec in specs:
        elements[spec.kind] += int(spec.elements)
    widest = max(spec.elements for spec in specs)
    counts = {kind: -(-total // widest) for kind, total in elements.items()}  # In widest layers.
    size = _group_size(list(counts.values()))
    kinds = [kind for kind, count in counts.items() for _ in range(0, count, size)]
    return tuple(sorted(kinds, key=lambda kind: isinstance(kind, CrossCache)))


def assign_layers(model: Model, groups: tuple[AnyCacheSpec, ...]) -> list[list[CachingLayer]]:
    """The layers of each group. A layer whose kind has no group, as a draft model's may not,
    joins a full one.
    """
    return _assign(_caching_layers(model), groups)


def _around_pooled(layers: list[CachingLayer]) -> tuple[AnyCacheSpec, ...]:
    """The groups of a model that pools tokens. What it keeps for good is far less than what it
    keeps of its last few tokens. So the former is one group, whose pages have no room to spare, and
    the latter takes as many groups of that size as it needs.
    """
    by_kind: dict[AnyCacheSpec, list[CachingLayer]] = {FullCache(): []}
    for layer in layers:
        by_kind.setdefault(layer.cache_spec.kind, []).append(layer)
    room = max(_elements(by_kind[FullCache()]), *(layer.cache_spec.elements for layer in layers))
    groups: list[AnyCacheSpec] = []
    for kind, own in by_kind.items():
        tries = ([kind] * n for n in count(math.ceil(_elements(own) / room)))
        groups += next(each for each in tries if max(map(_elements, _assign(own, each))) <= room)
    return tuple(groups)


def _assign(layers: list[CachingLayer], groups: Sequence[AnyCacheSpec]) -> list[list[CachingLayer]]:
    """Each layer, from the widest down, joins the emptiest group of its kind."""
    members: list[list[CachingLayer]] = [[] for _ in groups]
    held = [Fraction()] * len(groups)
    for layer in sorted(layers, key=lambda layer: -layer.cache_spec.elements):
        kind = layer.cache_spec.kind if layer.cache_spec.kind in groups else FullCache()
        emptiest = min((g for g, of in enumerate(groups) if of == kind), key=held.__getitem__)
        members[emptiest].append(layer)
        held[emptiest] += layer.cache_spec.elements
    return members


def _elements(layers: list[CachingLayer]) -> Fraction:
    """How many numbers these layers cache for one token."""
    return sum((layer.cache_spec.elements for layer in layers), Fraction())


def _ratios(model: Model) -> set[int]:
    return {part.ratio for layer in _caching_layers(model) for part in layer.cache_spec.parts}


def _caching_layers(model: Model) -> list[CachingLayer]:
    return [layer for layer in model.layers() if isinstance(layer, CachingLayer)]


def _group_size(counts: list[int]) -> int:
    """The most layers to a group that leave at most an eighth of the cache unused.

    Each group costs the scheduler a page table, and exact groups can be many: Gemma 3's 29 windowed
    and 5 full layers would make 34.
    """
    sizes = range(1, min(counts) + 1)
    return max(size for size in sizes if 8 * sum(-n % size for n in counts) <= sum(counts))
