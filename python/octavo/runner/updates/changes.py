"""What a runner does for each `RunnerChange`."""

import gc
import secrets
from typing import Protocol

import torch

from octavo.core.lifecycle import (
    ChangeOutcome,
    CommitWeights,
    LoadWeights,
    Memory,
    RunnerChange,
    Sleep,
    WakeUp,
)
from octavo.core.validation import InvalidValue
from octavo.ops.runtime.memory import trim_heap
from octavo.runner.model_instance import ModelInstance
from octavo.runner.updates.sleep import ParkedWeights
from octavo.runner.updates.weights import WeightUpdates
from octavo.weights.repository import LoadError


class Host(Protocol):
    """What `Changes` needs of its runner."""

    def free_cache(self) -> None: ...

    def allocate_cache(self) -> None: ...

    def note_new_weights(self, identity: str) -> None: ...


class Changes:
    """Replaces the weights of the first of `instances`, and puts them all to sleep."""

    def __init__(self, runner: Host, instances: list[ModelInstance], rank: int) -> None:
        self._runner, self._instances = runner, instances
        target = instances[0]
        self._updates = WeightUpdates(target.model, lambda: target.open_weights(rank))
        self._parked: list[ParkedWeights] | None = None

    @torch.inference_mode()
    def apply(self, change: RunnerChange) -> ChangeOutcome:
        try:
            match change:
                case LoadWeights():
                    return ChangeOutcome(unknown=self._load(change))
                case CommitWeights():
                    self._commit()
                case Sleep(discard):
                    self._sleep(discard)
                case WakeUp(memory):
                    self._wake_up(memory)
        except (InvalidValue, LoadError) as error:
            return ChangeOutcome(error=str(error))
        return ChangeOutcome()

    def _load(self, change: LoadWeights) -> list[str]:
        try:
            return [each.name for each in change.tensors if not self._updates.load(each)]
        finally:
            self._updates.keep_waiting()

    def _commit(self) -> None:
        self._updates.commit()
        if self._updates.moved:
            for each in self._instances:  # A draft head reads the model's embedding.
                each.drop_graphs()
            self._updates.moved = False
        self._runner.note_new_weights(secrets.token_hex())
        trim_heap()

    def _sleep(self, discard: bool) -> None:
        self._runner.free_cache()
        if discard:
            self._wake_up(["weights"])
            self._updates.discard()
        if self._parked is None:
            self._parked = [ParkedWeights(each.model, each.device) for each in self._instances]
        gc.collect()
        torch.cuda.empty_cache()
        trim_heap()

    def _wake_up(self, memory: list[Memory]) -> None:
        if "weights" in memory:
            for each in self._parked or ():
                each.restore()
            self._parked = None
        if "kv_cache" in memory:
            self._runner.allocate_cache()
