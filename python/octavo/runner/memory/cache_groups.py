"""Dividing a model's caching layers into groups, each with a page table of its own.

All groups draw pages from one pool, so each should cache about as many bytes for a token.
"""

from collections import Counter

from octavo.core.cache_spec import AnyCacheSpec, CrossCache, FullCache
from octavo.layers.base import CachingLayer
from octavo.models.model import Model


def plan_groups(model: Model) -> tuple[AnyCacheSpec, ...]:
    """The kind of each group, with those of cross-attention last."""
    specs = [layer.cache_spec for layer in _caching_layers(model)]
    if not specs:  # Pages of no size still give a prefix its name, and a draft model its table.
        return (FullCache(),)
    elements: Counter[AnyCacheSpec] = Counter()
    for spec in specs:
        elements[spec.kind] += spec.elements
    widest = max(spec.elements for spec in specs)
    counts = {kind: -(-total // widest) for kind, total in elements.items()}  # In widest layers.
    size = _group_size(list(counts.values()))
    kinds = [kind for kind, count in counts.items() for _ in range(0, count, size)]
    return tuple(sorted(kinds, key=lambda kind: isinstance(kind, CrossCache)))


def assign_layers(model: Model, groups: tuple[AnyCacheSpec, ...]) -> list[list[CachingLayer]]:
    """The layers of each group. A layer whose kind has no group, as a draft model's may not,
    joins a full one.
    """
    members: list[list[CachingLayer]] = [[] for _ in groups]
    for layer in _caching_layers(model):
        kind = layer.cache_spec.kind if layer.cache_spec.kind in groups else FullCache()
        fitting = (layers for layers, group in zip(members, groups, strict=True) if group == kind)
        min(fitting, key=_elements).append(layer)
    return members


def _elements(layers: list[CachingLayer]) -> int:
    """How many numbers these layers cache for one token."""
    return sum(layer.cache_spec.elements for layer in layers)


def _caching_layers(model: Model) -> list[CachingLayer]:
    return [layer for layer in model.layers() if isinstance(layer, CachingLayer)]


def _group_size(counts: list[int]) -> int:
    """The most layers to a group that leave at most an eighth of the cache unused.

    Each group costs the scheduler a page table, and exact groups can be many: Gemma 3's 29 windowed
    and 5 full layers would make 34.
    """
    sizes = range(1, min(counts) + 1)
    return max(size for size in sizes if 8 * sum(-n % size for n in counts) <= sum(counts))
