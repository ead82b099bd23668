"""A decoder whose blocks share several residual streams."""

from collections.abc import Iterable
from typing import Any, Protocol

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.transformer import RunBlock, Stream
from octavo.models.vision.decoder import VisionLanguageModel
from octavo.models.vision.tower import VisionTower
from octavo.ops.rowwise import new_rows


class PendingWrite(Protocol):
    """A branch's output that is not in the streams yet, so that their next reader may write it."""

    def write_to(self, streams: Tensor) -> None: ...


class MultiStreamDecoder(VisionLanguageModel):
    """A decoder with `streams` residual streams side by side in each row, at first all alike.

    A block takes and returns the streams and a `PendingWrite`, or None, in place of a branch. No
    write is pending after `run_through`, so the next stage or a draft head gets the streams
    whole. `collapse` makes one stream of them for the final norm, and leaves them as they are.
    """

    last_stage_modules = ("collapse", *VisionLanguageModel.last_stage_modules)

    def __init__(
        self,
        a: Architecture,
        names: Names,
        tower: VisionTower | None = None,
        *,
        streams: int,
        collapse: nn.Module,
        **options: Any,
    ) -> None:
        super().__init__(a, names, tower, **options)
        assert not self.first_stage_blocks, "DeepStack adds to a single stream"
        self.streams = streams
        self.stream_width *= streams
        self.collapse = collapse

    def embed(self, batch: Batch) -> Tensor:
        return repeat_streams(super().embed(batch), self.streams)

    def run_through(self, blocks: Iterable[RunBlock], streams: Tensor, batch: Batch) -> Stream:
        pending: Any = None
        for block in blocks:
            streams, pending = block(streams, pending, batch)
        if pending is not None:
            pending.write_to(streams)
        return streams, None

    def finish(self, streams: Tensor, branch: Tensor | None) -> Tensor:
        return super().finish(self.collapse(streams), branch)


def repeat_streams(x: Tensor, count: int) -> Tensor:
    """`count` copies of each row, side by side."""
    streams = new_rows(x, count, x.shape[1])
    ops.copy(streams, x.unsqueeze(1).expand_as(streams))
    return streams.flatten(1)
