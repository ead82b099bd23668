"""A function of a `Batch`, with its input buffers and its graphs."""

from collections.abc import Callable
from functools import partial
from operator import add

from torch import Tensor

from octavo.core.step import StepPlan
from octavo.layers.base import Batch, Extent
from octavo.runner.graphs import Forward, Graphs
from octavo.runner.inputs import InputBuffers


class ForwardPass:
    """Runs `function` on each plan that it is given, through the graphs of `new_graphs`."""

    def __init__(
        self,
        function: Callable[[Batch], Tensor],
        inputs: InputBuffers,
        largest: Extent,
        new_graphs: Callable[[Forward, Extent], Graphs],
    ) -> None:
        def forward(extent: Extent = largest) -> Tensor:
            return function(inputs.batch(extent))

        self._inputs, self.profile_run = inputs, forward
        self._new_graphs = partial(new_graphs, forward, largest)
        self.drop_graphs()

    def drop_graphs(self) -> None:
        self._graphs = self._new_graphs()

    def padded(self, plan: StepPlan) -> int:
        """How many rows the plan's step has, with the padding that its graph needs."""
        return self._graphs.padded(_extent(plan))

    def run(self, plan: StepPlan) -> Tensor:
        """The function's row for each token of the plan, valid until the next run."""
        extent = _extent(plan)
        self._inputs.fill(plan, self._graphs.padded(extent))
        return self._graphs.run(extent)[: extent.tokens]


def _extent(plan: StepPlan) -> Extent:
    lists = plan.counts, map(add, plan.starts, plan.counts), plan.replica_tokens
    return Extent(sum(plan.counts), *(max(each, default=0) for each in lists))
