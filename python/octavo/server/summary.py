"""What the log says at start-up of the model, the device and the memory."""

from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.runner.memory.host import describe_bytes


def summary(options: EngineOptions, limits: Limits) -> list[str]:
    """The lines for an engine whose options are pinned to a commit."""
    model, parallel, setup = options.model, options.parallel, limits.setup
    commit = f" at commit {model.revision}" if model.revision else ""
    device = f"device: {setup.device}, {setup.kernels}"
    if parallel.world_size > 1:
        device += f", {parallel.world_size} ranks"
    if parallel.expert_parallel_size > 1:
        device += f", each block's experts divided among {parallel.expert_parallel_size}"
    each = f" for each of {parallel.data_parallel_size} replicas"
    return [
        f"model: {model.model}{commit}, {setup.dtype}, up to {limits.max_length:,} tokens",
        device,
        f"memory: {describe_bytes(setup.weight_bytes)} of weights and "
        f"{describe_bytes(setup.page_bytes + setup.state_bytes)} of cache"
        + each
        * (parallel.engines > 1),
        f"cache: {_capacity(limits)}" + f",{each}" * (limits.replicas > 1),
    ]


def _capacity(limits: Limits) -> str:
    held = []
    if limits.setup.page_bytes:
        tokens = limits.pages // sum(group.shared for group in limits.groups) * limits.page_size
        longest = limits.pages / limits.peak_pages(limits.max_length)
        held.append(f"{tokens:,} tokens, or {longest:.1f} sequences of the full length")
    if limits.state_slots:
        held.append(f"{limits.state_slots:,} recurrent states")
    return ", and ".join(held) or "none needed"
