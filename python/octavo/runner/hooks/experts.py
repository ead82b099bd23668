"""Keeping a replica in step with the others whose experts it shares."""

from torch import Tensor

from octavo.core.step import Limits, StepPlan
from octavo.layers.base import Batch
from octavo.layers.expert_parallel import Exchange, ParallelExperts
from octavo.runner.graphs.captured import bucket_of
from octavo.runner.hooks.base import StepHook
from octavo.runner.model_instance import ModelInstance
from octavo.runner.sequence_table import SequenceTable


class ExpertHook(StepHook):
    """Tells the experts how many rows each replica sends, and runs them alone in an idle step."""

    def __init__(
        self, exchange: Exchange, instance: ModelInstance, limits: Limits, table: SequenceTable
    ) -> None:
        self._exchange = exchange
        self._most_tokens, self._captures = limits.max_step_tokens, instance.captures
        layers = [each for each in instance.model.modules() if isinstance(each, ParallelExperts)]

        def serve(batch: Batch) -> Tensor:
            for layer in layers:
                layer.serve(instance.activation_dtype, instance.device)
            return batch.token_ids

        self._idle = instance.add_pass(limits, table, serve)

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        # A captured graph fixes the sizes of its collectives, so all take the busiest one's bucket.
        counts = plan.replica_tokens
        bucket = self._captures and bucket_of(max(counts), self._most_tokens)
        self._exchange.counts = [bucket] * len(counts) if bucket else counts
        return {}

    def profile_run(self) -> None:
        self._exchange.counts = [self._most_tokens] * self._exchange.parallel.replicas

    def run_idle(self, plan: StepPlan) -> None:
        """Take part in a step in which this replica has no token."""
        self.before_forward(plan, 0)
        self._idle.run(plan)
