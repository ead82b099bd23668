"""One runner, in this process."""

from collections.abc import Callable
from pathlib import Path

import torch

from octavo.core.lifecycle import ChangeOutcome, RunnerChange
from octavo.core.options import EngineOptions
from octavo.core.step import Masks, StepPlan, StepResult
from octavo.core.transfers import OnOutcome, Transfer
from octavo.layers.collectives import SINGLE_RANK, ParallelState
from octavo.runner.device import resolve_device, working_on
from octavo.runner.model_shard import save_shard
from octavo.runner.runner import Runner


class LocalExecutor:
    """An `Executor` that calls one runner directly."""

    def __init__(self, options: EngineOptions, replica: int = 0) -> None:
        self._load(options, resolve_device(options.device.device, replica), SINGLE_RANK)

    def _load(self, options: EngineOptions, device: torch.device, parallel: ParallelState) -> None:
        self._options = options
        with working_on(device):
            self.runner = Runner(options, device, parallel)
        self.limits = self.runner.limits
        self.steps_in_flight = 1 if device.type == "cpu" else 2

    def forward(self, plan: StepPlan) -> None:
        with working_on(self.runner.device):
            self.runner.forward(plan)

    def sample(self, masks: Masks) -> Callable[[], StepResult]:
        with working_on(self.runner.device):
            return self.runner.sample(masks)

    def transfer(self, transfers: list[Transfer], on_outcome: OnOutcome) -> None:
        with working_on(self.runner.device):
            self.runner.transfer(transfers, on_outcome)

    def change(self, change: RunnerChange) -> list[ChangeOutcome]:
        with working_on(self.runner.device):
            outcome = self.runner.change(change)
        self.limits = self.runner.limits
        return [outcome]

    def check(self) -> None:
        """A runner in this process cannot be lost."""

    def save(self, folder: str, part_bytes: int) -> None:
        with working_on(self.runner.device):
            save_shard(self._options, SINGLE_RANK, self.runner.device, Path(folder), part_bytes)

    def close(self) -> None:
        del self.runner
