"""Starting a model's replicas, each in a process that is started again if it dies."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from octavo.core.options import EngineOptions
from octavo.core.step import Limits
from octavo.frontend.client.base import EngineClient
from octavo.frontend.client.engine_process import EngineProcess
from octavo.frontend.client.recovery import Recovery
from octavo.frontend.client.router import Router

_MODEL_FILES = "config.json", "*.safetensors", "*.gguf", "pytorch_model*.bin"


def engine_processes(options: EngineOptions, step_timeout: float) -> EngineClient:
    """Start a process for each replica, and return one client for all of them."""
    files = _local_files(options)

    def restart(replica: int, limits: Limits) -> EngineProcess:
        if _local_files(options) != files:  # Streams would go on with another model.
            raise ValueError(f"the files of {options.model.model} have changed since the start")
        # Requests are checked against the first cache, whatever memory is free by now.
        slots = limits.state_slots or options.cache.num_state_slots
        cache = replace(options.cache, num_gpu_blocks_override=limits.pages, num_state_slots=slots)
        return EngineProcess(replace(options, cache=cache), step_timeout, replica)

    clients = [
        Recovery(EngineProcess(options, step_timeout, replica), partial(restart, replica))
        for replica in range(options.parallel.engines)
    ]
    return Router(clients) if len(clients) > 1 else clients[0]


def _local_files(options: EngineOptions) -> dict[Path, tuple[int, int]]:
    """The size and time of each file of a local model. One on the Hub is pinned to a commit."""
    model = Path(options.model.model).expanduser()
    found = [model, *(file for pattern in _MODEL_FILES for file in model.glob(pattern))]
    return {f: (f.stat().st_size, f.stat().st_mtime_ns) for f in found if f.is_file()}
