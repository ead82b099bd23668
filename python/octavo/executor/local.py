"""One runner, in this process."""

from collections.abc import Callable

from octavo.core.options import EngineOptions
from octavo.core.step import Masks, StepPlan, StepResult
from octavo.runner.runner import Runner


class LocalExecutor:
    def __init__(self, options: EngineOptions) -> None:
        self.runner = Runner(options)
        self.limits = self.runner.limits
        self.steps_in_flight = 1 if self.runner.device.type == "cpu" else 2

    def forward(self, plan: StepPlan) -> None:
        self.runner.forward(plan)

    def sample(self, masks: Masks) -> Callable[[], StepResult]:
        return self.runner.sample(masks)

    def close(self) -> None:
        del self.runner
