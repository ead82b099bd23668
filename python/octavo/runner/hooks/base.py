"""How a feature takes part in a step without the runner knowing what it does."""

from torch import Tensor

from octavo.core.step import StepPlan


class StepHook:
    """Fills buffers at fixed addresses, which some of the model's layers read."""

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        """Before a forward pass over `padded` rows. Returns why some slots' sequences must fail."""
        return {}

    def profile_run(self) -> Tensor | None:
        """Do its largest work, for a GPU's memory to be measured. Returns as much as it keeps."""

    def select(self, rows: list[int]) -> None:
        """Before the head runs on these rows of that pass."""

    def after_forward(self, hidden: Tensor) -> None:
        """After the pass, with its output."""
