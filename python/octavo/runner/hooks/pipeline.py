"""Passing the residual stream between the stages of a pipeline, outside their graphs."""

import torch
from torch import Tensor

from octavo.core.step import Limits, StepPlan
from octavo.layers.collectives import Place
from octavo.models.transforms.pipeline_parallel import Stage
from octavo.ops.runtime.devices import activation_dtype
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.hooks.base import Feed


class Relay(Feed):
    def __init__(
        self, stage: Stage, place: Place, limits: Limits, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._stage = stage
        self._place = place
        dtype = activation_dtype(dtype, device)
        stage.arrived = lazy_zeros((limits.max_step_tokens, stage.width), dtype, device)

    def fill(self, plan: StepPlan, padded: int) -> dict[int, str]:
        if not self._stage.first:
            self._place.receive(self._stage.arrived[: sum(plan.counts)])
        return {}

    def drain(self, hidden: Tensor) -> None:
        if not self._stage.last:
            self._place.send_on(hidden)
