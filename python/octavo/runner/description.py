"""Describing what a runner has loaded, and on what."""

import platform
from collections.abc import Sequence

import torch

from octavo import ops
from octavo.core.step import Limits, Setup
from octavo.runner.model_instance import ModelInstance


def describe(instances: Sequence[ModelInstance], limits: Limits, dtype: torch.dtype) -> Setup:
    """The setup of a main model and any draft model, whose cache has its size."""
    main = instances[0]
    if main.device.type == "cpu":
        threads = torch.get_num_threads()
        device = f"{platform.machine()} CPU with {threads} thread{'s' * (threads > 1)}"
        kernels = f"{ops.cpu_level()} kernels"
    else:
        device = f"{torch.cuda.get_device_name(main.device)} ({main.device})"
        kernels = f"{ops.build_backend()} kernels, {main.attention_backend} attention"
    return Setup(
        device=device,
        kernels=kernels,
        dtype=str(dtype).removeprefix("torch."),
        weight_bytes=sum(each.weight_bytes for each in instances),
        page_bytes=limits.pages * sum(each.storage.page_bytes for each in instances),
        state_bytes=limits.state_slots * main.states.slot_bytes,
    )
