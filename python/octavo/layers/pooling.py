"""A cache with one entry for each group of neighbouring tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from octavo import ops
from octavo.core.cache_spec import AnyCacheSpec, CachePart, FullCache, PendingCache, WindowCache
from octavo.layers.base import Batch
from octavo.layers.norm import Norm
from octavo.layers.rotary import Rotary, StepRotary
from octavo.layers.rows import RowStore
from octavo.ops.pooling import MAX_POOLED_WIDTH
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError


class PendingInputs(RowStore):
    """The inputs of tokens whose group has not ended, or that the next group pools too.

    Gates and angles need more than 8 bits, so in an FP8 cache a number takes several elements.
    """

    _dtype: torch.dtype | None = None

    @property
    def cache_spec(self) -> AnyCacheSpec:
        parts = (CachePart(1, self.width * (self._dtype.itemsize if self._dtype else 1)),)
        return WindowCache(self.window, parts=parts) if self.window else PendingCache(parts=parts)

    def keep_dtype(self, dtype: torch.dtype) -> None:
        """Hold numbers of this dtype in a cache whose elements are bytes."""
        self._dtype = dtype

    def bind_cache(self, parts: Sequence[Tensor], group: int) -> None:
        super().bind_cache([part.view(self._dtype or part.dtype) for part in parts], group)


class PooledCache(RowStore):
    """The entries that `ops.pool_groups` makes of every `ratio` tokens.

    The inputs that wait for their group's last token are cached too, by position. So a prefix hit,
    a chunk that ends within a group and a rejected draft are to them as to any keys.
    `position_bias` is the name of that tensor, if there is one.
    """

    def __init__(
        self,
        width: int,
        ratio: int,
        *,
        gated: bool = False,
        overlap: bool = False,
        position_bias: str = "",
        norm: Norm | None = None,
        rotary: Rotary | None = None,
        interleaved: bool = False,
        trailing: bool = False,
    ) -> None:
        if width % 16 or not 0 < width <= MAX_POOLED_WIDTH or not 0 < ratio <= 256:
            raise LoadError(
                f"cannot pool {ratio} tokens into an entry of {width} channels; Octavo pools up to "
                f"256 into a multiple of 16, up to {MAX_POOLED_WIDTH}"
            )
        super().__init__(1, width, name=position_bias)
        self.ratio = ratio
        self.gated = gated
        self.overlap = overlap
        self.norm = norm
        self.rotary = rotary
        self.interleaved = interleaved
        self.trailing = trailing
        self.channels = width * (2 if overlap else 1)
        """How many values a token has, and how many gates."""
        angles = 2 * len(rotary.spec.frequencies) if isinstance(rotary, StepRotary) else 0
        columns = self.channels * (2 if gated else 1) + -(-angles // 16) * 16
        self.pending = PendingInputs(1, columns, window=2 * ratio if overlap else 0)

    @property
    def cache_spec(self) -> AnyCacheSpec:
        return FullCache(parts=(CachePart(1, self.width, self.ratio),))

    @property
    def weight_count(self) -> int:
        return self.ratio * self.channels if self.name else 0

    def load(self, loader: Loader) -> None:
        self._bias = loader.vector(self.name, self.ratio, self.channels) if self.name else None

    def source(
        self, batch: Batch, selection: ops.Selection | None = None, values: RowStore | None = None
    ) -> ops.RowSource:
        return replace(super().source(batch, selection, values), ratio=self.ratio)

    def forward(self, values: Tensor, gates: Tensor | None, batch: Batch) -> None:
        pending, norm, rotary = self.pending, self.norm, self.rotary
        ops.pool_groups(
            values,
            gates,
            pending.rows,
            self.rows,
            batch.positions,
            batch.slot_mapping[pending.group],
            batch.slot_mapping[self.group],
            batch.page_tables[pending.group],
            batch.query_starts,
            position_bias=self._bias,
            overlap=self.overlap,
            norm_weight=norm.weight if norm else None,
            eps=norm.spec.eps if norm else 0.0,
            cos_sin=rotary.cos_sin if rotary else None,
            step_angles=isinstance(rotary, StepRotary),
            interleaved=self.interleaved,
            trailing=self.trailing,
        )
