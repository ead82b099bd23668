"""Passing the residual stream between the stages of a pipeline, outside their graphs."""

import torch
from torch import Tensor

from octavo.core.step import Limits, StepPlan
from octavo.layers.collectives import ParallelState
from octavo.models.transforms.pipeline_parallel import Stage
from octavo.ops.runtime.devices import activation_dtype
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.hooks.base import StepHook


class PipelineHook(StepHook):
    """Receives a stage's input from the stage before, and sends its output to the next."""

    def __init__(
        self,
        stage: Stage,
        parallel: ParallelState,
        limits: Limits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._stage = stage
        self._parallel = parallel
        dtype = activation_dtype(dtype, device)
        stage.received = lazy_zeros((limits.max_step_tokens, stage.width), dtype, device)

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        if not self._stage.first:
            self._parallel.receive_from_previous_stage(self._stage.received[: sum(plan.counts)])
        return {}

    def after_forward(self, hidden: Tensor) -> None:
        if not self._stage.last:
            self._parallel.send_to_next_stage(hidden)
