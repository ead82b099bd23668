"""Encoding images once, and laying their embeddings over the rows of each step."""

from bisect import bisect_left
from functools import partial

import torch
from torch import Tensor

from octavo.core.bounded_cache import BoundedCache
from octavo.core.messages import Media
from octavo.core.step import Limits, StepPlan
from octavo.layers.splice import Splice
from octavo.models.model import InputEncoder, Model
from octavo.ops.runtime.memory import lazy_zeros
from octavo.runner.device import upload
from octavo.runner.hooks.base import Feed
from octavo.runner.sequence_table import Slots

_CACHE_BYTES = 256 << 20


class MediaFeed(Feed):
    """An image is encoded when a step first reaches it."""

    @staticmethod
    def of(model: Model, limits: Limits, slots: Slots) -> "list[MediaFeed]":
        """One, if this rank has a part of the model that takes media."""
        splices = (each for each in model.modules() if isinstance(each, Splice))
        return [MediaFeed(model, splice, limits, slots) for splice in splices]

    def __init__(self, model: Model, splice: Splice, limits: Limits, slots: Slots) -> None:
        (encoder,) = (each for each in model.modules() if isinstance(each, InputEncoder))
        self._encoder = encoder
        self._slots = slots
        self._cache = BoundedCache[Tensor](_CACHE_BYTES, lambda embeddings: embeddings.nbytes)
        self._begun: dict[int, Tensor] = {}  # By slot: the cache may drop one between two chunks.
        rows, device = limits.max_step_tokens, encoder.device
        splice.values = self._values = lazy_zeros((rows, model.hidden_size), encoder.dtype, device)
        splice.chosen = self._chosen = torch.zeros(rows, 1, dtype=torch.bool, device=device)

    def fill(self, plan: StepPlan, padded: int) -> dict[int, str]:
        for admission in plan.admissions:
            self._begun.pop(admission.slot, None)
        self._chosen[:padded] = False
        row = 0
        for slot, start, count in zip(plan.slots, plan.starts, plan.counts, strict=True):
            for media in self._slots.admissions[slot].media:
                first, end = (bisect_left(media.positions, at) for at in (start, start + count))
                if first < end:
                    rows = [row + position - start for position in media.positions[first:end]]
                    index = upload(rows, self._values.device, "int64")
                    self._values.index_copy_(0, index, self._take(slot, media, end)[first:end])
                    self._chosen.index_fill_(0, index, True)
            row += count
        return {}

    def rehearse(self) -> Tensor:
        self._encoder.encode(self._encoder.largest_input())
        return self._values.new_empty(_CACHE_BYTES, dtype=torch.uint8)

    def _take(self, slot: int, media: Media, end: int) -> Tensor:
        embeddings = self._begun.pop(slot, None)
        if embeddings is None:
            embeddings = self._cache.get(media.digest, partial(self._encoder.encode, media.data))
        if end < len(media.positions):
            self._begun[slot] = embeddings
        return embeddings
