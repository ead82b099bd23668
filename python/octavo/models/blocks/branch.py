"""What a block and tensor parallelism need to know of a token mixer or an MLP."""

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.weights.formats import Quantization


class Branch(nn.Module):
    """A part of a block that reads `[tokens, hidden_size]`, and whose output joins the residual.

    Under tensor parallelism each rank computes a partial output, and the ranks' outputs are summed.
    A branch shards only its own layers: one nested in it is asked separately. Pipeline stages and
    LoRA need nothing from a branch, as they find its layers by their types.
    """

    @property
    def input_format(self) -> ops.InputFormat | None:
        """The quantised form in which the norm before the branch may hand over its output."""
        return None

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        """Why the branch cannot be split over `shards` ranks, two or more; None if it can."""
        return f"{type(self).__name__} layers cannot be split"

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        """Narrow the branch's layers to this rank's part, before they are loaded."""
        raise NotImplementedError


class Mixer(Branch):
    """The branch in which tokens meet, such as attention.

    What a mixer keeps between steps is stated by the `CachingLayer`s among its modules.
    """

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        raise NotImplementedError


def group_size(quantization: Quantization, module: str) -> int:
    """How many of a module's columns share a scale; 1 if its columns can be split anywhere."""
    scheme = quantization.scheme(module, "block", torch.device("cpu"))
    return (scheme and scheme.group_size) or 1
