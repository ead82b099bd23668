"""How a feature takes part in a step without the runner knowing what it does."""

from torch import Tensor

from octavo.core.step import StepPlan


class StepHook:
    """A feature's part in a step. Most fill buffers at fixed addresses, which some layers read."""

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        """Prepare a pass over `padded` rows. Returns errors for sequences, by `seq_index`."""
        return {}

    def profile_run(self) -> Tensor | None:
        """Do the hook's largest work, so that a GPU's peak memory can be measured.

        Returns a tensor as large as what the hook keeps between steps, if it keeps anything.
        """

    def forget(self) -> None:
        """Drop what the model has computed, for its weights have changed."""

    def before_logits(self, rows: list[int]) -> None:
        """Prepare for the model's head, or its `Tail`, to run on these rows of the pass."""

    def after_forward(self, hidden: Tensor) -> None:
        """Take the output of the pass."""
