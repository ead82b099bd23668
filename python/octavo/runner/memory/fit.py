"""Refusing a model whose weights cannot fit in memory, before they are downloaded."""

from collections.abc import Mapping, Sequence

import psutil

from octavo.core.options import EngineOptions
from octavo.core.system import cgroups
from octavo.runner.memory.host import describe_bytes, free_host_memory
from octavo.weights.repository import LoadError, Repository

_MOST_FOR_WEIGHTS = 0.9
"""A cure must leave some of the memory for the KV cache and activations."""


def check_gguf_fits(options: EngineOptions) -> None:
    """Check by the size of the files, since even a GGUF model's config needs their download."""
    if (sizes := Repository(options.model).gguf_sizes()) is None:
        return
    parallel = options.parallel
    gpus = _gpu_sizes(options.device.device)
    if parallel.distributed_executor_backend == "ray" or 0 < len(gpus) < parallel.world_size:
        return  # The memory may be on other nodes, whose ranks check it.
    copies = 1 if gpus else parallel.engines
    free = sum(gpus[: parallel.world_size]) if gpus else free_host_memory()
    if sizes.chosen * copies > free:
        cures = {name: size * copies for name, size in sizes.others.items()}
        raise too_large(options.model.model, sizes.chosen * copies, free, bool(gpus), cures)


def too_large(
    model: str, needed: int, free: int, on_gpu: bool, cures: Mapping[str, int]
) -> LoadError:
    """The error for weights that do not fit. `cures` are other ways to load them, with sizes."""
    where = "of GPU memory is free" if on_gpu else "of memory is free"
    if not on_gpu and any(
        left < psutil.virtual_memory().available for left in cgroups.memory_headroom()
    ):
        where += " within the container's limit"
    smaller = sorted((size, name) for name, size in cures.items() if 0 < size < needed)
    cure = f"Use a smaller model, or more {'GPUs' if on_gpu else 'memory'}."
    if fitting := [each for each in smaller if each[0] <= free * _MOST_FOR_WEIGHTS]:
        size, name = fitting[-1]
        cure = f"It would fit as {name}, in {describe_bytes(size)}."
    elif smaller:
        size, name = smaller[0]
        cure = f"Even as {name} it takes {describe_bytes(size)}, which leaves no room. {cure}"
    return LoadError(
        f"the weights of {model} need {describe_bytes(needed)}, and {describe_bytes(free)} "
        f"{where}. {cure}"
    )


def _gpu_sizes(device: str) -> Sequence[int]:
    """The bytes of each GPU that the option may use. Asking what is free would take some."""
    import torch

    from octavo import ops

    if device == "cpu" or ops.build_backend() == "cpu" or not torch.cuda.is_available():
        return []
    first = int(index) if (index := device.partition(":")[2]).isdecimal() else 0
    indices = range(first, torch.cuda.device_count())
    return [torch.cuda.get_device_properties(index).total_memory for index in indices]
