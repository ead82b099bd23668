"""Encoding images once, and laying their embeddings over the rows of each step."""

from bisect import bisect_left
from copy import copy
from functools import partial

import torch
from torch import Tensor

from octavo.core.bounded_cache import BoundedCache
from octavo.core.messages import MultiModalItem
from octavo.core.step import Limits, StepPlan
from octavo.layers.splice import Splice
from octavo.models.model import InputEncoder, Model
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.device import upload
from octavo.runner.hooks.base import StepHook
from octavo.runner.sequence_table import SequenceTable

_CACHE_BYTES = 256 << 20


class MediaHook(StepHook):
    """Writes images' embeddings for `Splice`. An image is encoded when a step reaches it."""

    @staticmethod
    def of(model: Model, limits: Limits, table: SequenceTable) -> "list[MediaHook]":
        """One hook if this rank's part of the model takes media, or else none."""
        splices = (each for each in model.modules() if isinstance(each, Splice))
        return [MediaHook(model, splice, limits, table) for splice in splices]

    def __init__(self, model: Model, splice: Splice, limits: Limits, table: SequenceTable) -> None:
        (encoder,) = (each for each in model.modules() if isinstance(each, InputEncoder))
        self._encoder = encoder
        self._table = table
        self._cache = BoundedCache[Tensor](_CACHE_BYTES, lambda embeddings: embeddings.nbytes)
        self._shape = limits.max_step_tokens, 1 + splice.depth, model.hidden_size
        self._attach(splice)

    def filling(self, splice: Splice) -> "MediaHook":
        """A hook for another layer like this one's, with which it shares the encoded images."""
        other = copy(self)
        other._attach(splice)
        return other

    def _attach(self, splice: Splice) -> None:
        # By `seq_index`: an image that spans two chunks, between which the cache may drop it.
        self._begun: dict[int, Tensor] = {}
        rows, device = self._shape[0], self._encoder.device
        splice.values = lazy_zeros(self._shape, self._encoder.dtype, device)
        self._values = splice.values.flatten(1)
        self._filled = 0  # No row from this one on is chosen.
        splice.chosen = self._chosen = torch.zeros(rows, 1, dtype=torch.bool, device=device)

    def before_forward(self, plan: StepPlan, padded: int) -> dict[int, str]:
        for admission in plan.admissions:
            self._begun.pop(admission.seq_index, None)
        if self._filled:
            self._chosen[: self._filled] = False
            self._values[: self._filled] = 0
            self._filled = 0
        row = 0
        for seq_index, start, count in zip(plan.seq_indices, plan.starts, plan.counts, strict=True):
            for media in self._table.admissions[seq_index].media:
                first, end = (bisect_left(media.positions, at) for at in (start, start + count))
                if first < end:
                    rows = [row + position - start for position in media.positions[first:end]]
                    self._filled = rows[-1] + 1
                    index = upload(rows, self._values.device, "int64")
                    self._values.index_copy_(0, index, self._take(seq_index, media, end)[first:end])
                    self._chosen.index_fill_(0, index, True)
            row += count
        return {}

    def forget(self) -> None:
        self._cache.clear()

    def profile_run(self) -> Tensor:
        self._encoder.encode(self._encoder.largest_input())
        return self._values.new_empty(_CACHE_BYTES, dtype=torch.uint8)

    def _take(self, seq_index: int, media: MultiModalItem, end: int) -> Tensor:
        embeddings = self._begun.pop(seq_index, None)
        if embeddings is None:
            embeddings = self._cache.get(media.digest, partial(self._encoder.encode, media.data))
        if end < len(media.positions):
            self._begun[seq_index] = embeddings
        return embeddings
