"""Choosing the limits of a step and the size of the cache, where the options leave them open."""

import torch

from octavo.core.options import CacheOptions
from octavo.models.model import Model
from octavo.runner.memory.host import describe_bytes
from octavo.weights.repository import LoadError

DEFAULT_CPU_BYTES = 4 << 30
# A small model on a large GPU would get tens of millions of pages, each with its bookkeeping.
_MOST_DEFAULT_PAGES = 1 << 20


def max_sequences(asked: int | None, model: Model, gpu_bytes: int) -> int:
    """How many sequences may run at once. `gpu_bytes` is the GPU's whole memory, or 0 on a CPU."""
    # A GPU keeps an int32 for every position that every sequence may reach, and indexes by int32.
    roomy = gpu_bytes >= 70 << 30 and model.max_length <= 1 << 18
    count = asked or (1024 if roomy else 256)
    if gpu_bytes and count * model.max_length >= 1 << 31:
        raise LoadError(
            f"on a GPU, max_num_seqs={count} times max_model_len={model.max_length} must be below "
            f"2^31; lower either"
        )
    return count


def max_step_tokens(asked: int | None, model: Model, device: torch.device, stages: int) -> int:
    """How many tokens one step may compute."""
    least = model.max_length if model.no_chunking else 1
    if asked and asked < least:
        raise LoadError(
            f"this model takes each input in one step, so max_num_batched_tokens={asked} must be "
            f"at least max_model_len={least}; raise the one or lower the other"
        )
    # A CPU is at its peak rate well before 512, and a longer step only holds up those who decode.
    # A pipeline has a step in each stage, and stands partly idle while the first and last pass.
    return asked or max(max(512 // stages, 128) if device.type == "cpu" else 8192, least)


def count_pages(
    options: CacheOptions, page_bytes: int, least: int, free: int, gpu_budget: int | None = None
) -> int:
    """The size of the pool, given the memory that the weights leave free and, on a GPU, the part
    of it that `gpu_memory_utilization` allows.
    """
    default = min(DEFAULT_CPU_BYTES, free // 2)
    if gpu_budget is not None:
        default = min(gpu_budget, _MOST_DEFAULT_PAGES * page_bytes)
    size = options.kv_cache_memory_bytes or default
    pages = options.num_gpu_blocks_override or size // page_bytes
    if pages * page_bytes > free:
        raise LoadError(
            f"a KV cache of {describe_bytes(pages * page_bytes)} does not fit in the "
            f"{describe_bytes(free)} that the weights leave free; lower "
            f"kv_cache_memory_bytes or num_gpu_blocks_override"
        )
    if pages < least:
        raise LoadError(
            f"the KV cache needs at least {least * page_bytes} bytes and has "
            f"{pages * page_bytes}; raise kv_cache_memory_bytes, or free some memory"
        )
    return pages
