"""Runners in other processes, one for each rank. Those of a replica all run the same plans."""

import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch
from msgspec import structs

from octavo.core.lifecycle import ChangeOutcome, RunnerChange
from octavo.core.options import EngineOptions
from octavo.core.step import ExecutorFailed, Limits, Masks, StepPlan, StepResult
from octavo.core.transfers import OnOutcome, Transfer
from octavo.core.validation import InvalidValue
from octavo.executor import wire
from octavo.executor.processes import Processes
from octavo.executor.worker_group import Launcher, WorkerGroup
from octavo.layers.collectives import ParallelState
from octavo.runner.model_shard import ModelShard
from octavo.weights.location import absolute_name
from octavo.weights.repository import LoadError

_STEP_TIMEOUTS, _LOAD_TIMEOUTS = 5, 60  # In multiples of distributed_timeout_seconds.
_ADVICE = (
    "The ranks cannot reach each other. On GPUs, try NCCL_P2P_DISABLE=1 within a node; between "
    "nodes, NCCL_IB_DISABLE=1, and NCCL_SOCKET_IFNAME (on CPUs GLOO_SOCKET_IFNAME) set to an "
    "interface that no firewall blocks. NCCL_DEBUG=INFO shows more."
)


class DistributedExecutor:
    """A `JointExecutor` that sends each plan to its ranks, and waits for all their results."""

    def __init__(self, options: EngineOptions, replica: int = 0) -> None:
        parallel = options.parallel
        everyone = [ParallelState.of(parallel, rank) for rank in range(parallel.world_size)]
        ModelShard(options, everyone[0])  # Refuse what the ranks would, before starting any.
        launcher = _launch(options, replica)
        self._timeout = parallel.distributed_timeout_seconds
        self._workers = WorkerGroup(launcher, self._timeout)
        self.close: Callable[[], None] = weakref.finalize(self, self._workers.close)
        replicas = range(parallel.joint_replicas)
        self._ranks = [tuple(each.rank for each in everyone if each.replica == i) for i in replicas]
        self._repeats = [wire.admission_repeats() for _ in replicas]
        # A replica's first rank of the last stage, whose sampled tokens are the result.
        self._output_rank = -parallel.tensor_parallel_size
        try:
            loaded = self._start(_with_absolute_paths(options), launcher.placements)
        except BaseException as error:
            self.close()
            raise LoadError(error) if isinstance(error, ExecutorFailed) else error from None
        self.limits = Limits.common([reply.limits for reply in loaded if reply.limits])
        self.steps_in_flight = parallel.pipeline_parallel_size + loaded[0].on_gpu

    def forward(self, *plans: StepPlan) -> None:
        with ExitStack() as sending:
            commands = {}
            for ranks, repeats, plan in zip(self._ranks, self._repeats, plans, strict=True):
                admissions = sending.enter_context(repeats.shorten(plan.admissions))
                commands[ranks] = wire.Forward(structs.replace(plan, admissions=[]), admissions)
            self._workers.command_each(commands)

    def sample(self, masks: Masks, replica: int = 0) -> Callable[[], StepResult]:
        ranks = self._ranks[replica]
        command_id = self._workers.command_each({ranks: wire.Sample(masks)})
        seconds = _STEP_TIMEOUTS * self._timeout

        def collect() -> StepResult:
            replies = self._workers.replies(command_id, seconds, "finish a step", ranks)
            results = [reply.result or StepResult() for reply in replies]
            for each in results:
                results[self._output_rank].errors |= each.errors
            return results[self._output_rank]

        return collect

    def transfer(self, transfers: list[Transfer], on_outcome: OnOutcome, replica: int = 0) -> None:
        ranks = self._ranks[replica]
        self._workers.on_outcome |= dict.fromkeys(ranks, on_outcome)
        self._workers.command_each({ranks: wire.Transfers(transfers)})

    def change(self, change: RunnerChange) -> list[ChangeOutcome]:
        replies = self._call(wire.Change(change), _LOAD_TIMEOUTS, "change its weights or memory")
        self.limits = Limits.common([reply.limits for reply in replies if reply.limits])
        return [reply.changed or ChangeOutcome() for reply in replies]

    def check(self) -> None:
        self._workers.check()

    def save(self, folder: str, part_bytes: int) -> None:
        replies = self._call(wire.Save(folder, part_bytes), _LOAD_TIMEOUTS, "save its weights")
        for rank, reply in enumerate(replies):
            if reply.error:
                raise OSError(f"{self._workers.name(rank)}: {reply.error}")

    def _start(self, options: EngineOptions, placements: list[wire.Placement]) -> list[wire.Reply]:
        port = self._call(wire.Start(options, placements), _LOAD_TIMEOUTS, "start")[0].port
        try:
            self._call(wire.Join(port), 1, "finish a test all-reduce")
        except ExecutorFailed as error:
            raise ExecutorFailed(f"{error}. {_ADVICE}") from None
        return self._call(wire.Load(), _LOAD_TIMEOUTS, "load the model")

    def _call(self, command: wire.Command, timeouts: int, task: str) -> list[wire.Reply]:
        return self._workers.replies(self._workers.command(command), timeouts * self._timeout, task)


def _with_absolute_paths(options: EngineOptions) -> EngineOptions:
    """The options with absolute paths: a rank on Ray has another working folder than ours."""
    named = {key: vars(options.model)[key] for key in ("model", "download_dir", "mmproj")}
    absolute: dict[str, Any] = {key: absolute_name(name) for key, name in named.items() if name}
    model, drafting = replace(options.model, **absolute), options.drafting
    if draft := (config := drafting.speculative_config or {}).get("model"):
        drafting = replace(drafting, speculative_config=config | {"model": absolute_name(draft)})
    if kept := (offload := options.offload).kv_offloading_dir:
        offload = replace(offload, kv_offloading_dir=str(Path(kept).expanduser().absolute()))
    return replace(options, model=model, drafting=drafting, offload=offload)


def _launch(options: EngineOptions, replica: int) -> Launcher:
    backend, has_ray = options.parallel.distributed_executor_backend, find_spec("ray")
    if backend == "ray" and not has_ray:
        raise InvalidValue(
            "this needs Ray: pip install 'octavo[ray]'", "distributed_executor_backend"
        )
    if backend == "ray" or (backend is None and has_ray and _gpus_may_be_elsewhere(options)):
        from octavo.executor.ray_actors import RayActors, cluster_has_gpus, join_cluster

        if join_cluster() if backend else cluster_has_gpus():
            return RayActors(options)
        if backend:
            _report_no_cluster()
    return Processes(options, replica)


def _report_no_cluster() -> None:
    if (address := os.environ.get("RAY_ADDRESS", "")) not in ("", "auto", "local"):
        raise LoadError(
            f"no Ray cluster answers at RAY_ADDRESS={address}; run `ray start --head` there, or "
            f"unset it to run the ranks as local processes"
        )
    warnings.warn(
        "No Ray cluster is running, so the ranks are local processes. To use one, run `ray start "
        '--head` first; distributed_executor_backend="mp" hides this.',
        stacklevel=2,
    )


def _gpus_may_be_elsewhere(options: EngineOptions) -> bool:
    needed = options.parallel.all_ranks
    if options.device.device == "cpu" or torch.cuda.device_count() >= needed:
        return False
    names = (process.info["name"] for process in psutil.process_iter(["name"]))
    return "RAY_ADDRESS" in os.environ or "raylet" in names
