"""Dividing the cache's memory between pages and recurrent states."""

from typing import NamedTuple

from msgspec.structs import replace

from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.runner.memory.host import describe_bytes
from octavo.weights.repository import LoadError

DEFAULT_CPU_BYTES = 4 << 30
# A small model on a large GPU would get tens of millions of pages, each with its bookkeeping.
_MOST_DEFAULT_PAGES = 1 << 20
_EMPTY_PAGES = 1 << 17  # Without attention, pages take no memory. They still name prefixes.
_LEAST_SLOTS = 2  # A snapshot, and a sequence that starts from it.


class CacheCosts(NamedTuple):
    """What one rank's cache costs, in bytes."""

    page: int
    slot: int
    """A recurrent state of the main model."""
    sequence: int
    """The recurrent states that a draft model keeps for each running sequence."""
    recurrent: bool
    """Whether the main model has a recurrent layer, on this rank or another."""


def size_cache(
    limits: Limits, options: EngineOptions, costs: CacheCosts, free: int, gpu_budget: int | None
) -> Limits:
    """`limits` with the sizes of both pools, given the memory that the weights leave free and, on
    a GPU, the part of it that `gpu_memory_utilization` allows.
    """
    cache, least_pages = options.cache, len(limits.groups)
    default = min(DEFAULT_CPU_BYTES, free // 2) if gpu_budget is None else gpu_budget
    size = cache.kv_cache_memory_bytes or default
    limits = _with_states(limits, options, costs, size // 2 if costs.page else size)
    states = limits.state_slots * costs.slot + limits.max_sequences * costs.sequence
    if cache.num_gpu_blocks_override:
        pages = cache.num_gpu_blocks_override
    elif not costs.page:
        pages = max(_EMPTY_PAGES, limits.peak_pages(limits.max_length)) if states <= size else 0
    else:
        pages = max(size - states, 0) // costs.page
        if gpu_budget is not None and not cache.kv_cache_memory_bytes:
            pages = min(pages, _MOST_DEFAULT_PAGES)

    counted = ""
    if states:
        each = f" ({limits.state_slots} of {describe_bytes(costs.slot)})" if costs.slot else ""
        counted = f", with {describe_bytes(states)} of recurrent states{each},"
    fewer = "lower num_state_slots, " if cache.num_state_slots else ""
    if pages < least_pages:
        has = pages * costs.page + states if cache.num_gpu_blocks_override else size
        raise LoadError(
            f"the KV cache{counted} needs at least {least_pages * costs.page + states} bytes and "
            f"has {has}; {fewer}raise kv_cache_memory_bytes, or free some memory"
        )
    if (total := pages * costs.page + states) > free:
        raise LoadError(
            f"a KV cache of {describe_bytes(total)}{counted} does not fit in the "
            f"{describe_bytes(free)} that the weights leave free; {fewer}lower "
            f"kv_cache_memory_bytes or num_gpu_blocks_override"
        )
    return replace(limits, pages=pages)


def _with_states(limits: Limits, options: EngineOptions, costs: CacheCosts, size: int) -> Limits:
    """`limits` with as many states as fit in `size` bytes and can be put to use."""
    slots = options.cache.num_state_slots
    if slots and not (costs.recurrent or costs.sequence):
        raise LoadError("this model has no recurrent layer; leave num_state_slots out")
    if not slots:
        speculation = options.drafting.speculation
        drafts = speculation.num_speculative_tokens if speculation else 0
        # A sequence has its own state, about two snapshots, and a state for each draft.
        useful = limits.max_sequences * (3 + drafts) + 64
        each = costs.slot + costs.sequence
        slots = max(min(useful, size // each), _LEAST_SLOTS) if each else useful
    return replace(
        limits,
        state_slots=slots if costs.recurrent else 0,
        max_sequences=min(limits.max_sequences, slots) if costs.sequence else limits.max_sequences,
    )
