"""What all layers have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from octavo.core.cache_spec import AnyCacheSpec, StateSpec
from octavo.ops.prefill import Chunk
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader


class Extent(NamedTuple):
    """Upper bounds on a step: all that the host knows of it while a graph is being made."""

    tokens: int
    queries: int
    """The most tokens that one sequence computes."""
    length: int
    """The most tokens that one sequence has, cached or computed."""
    busiest: int = 0
    """The most tokens that any of the replicas computes, if they share their experts."""


@dataclass(frozen=True)
class Batch:
    """One step's inputs, as int32 views of buffers that never move, so that graphs can read them.

    Rows beyond the step's own are padding: their slots are negative and their sequences empty.
    """

    extent: Extent
    token_ids: Tensor
    positions: Tensor
    query_starts: Tensor
    lengths: Tensor
    source_lengths: Tensor
    """How many states of the encoder each sequence has, for cross-attention."""
    slot_mapping: Sequence[Tensor]
    """By cache group, but for those of cross-attention: each token's slot in the cache."""
    page_tables: Sequence[Tensor]
    """By cache group: each sequence's pages."""
    state_sources: Tensor
    """The slot of the recurrent state that each sequence starts from, or -1 for a zero state."""
    state_targets: Tensor
    """For each token, the slot that gets the recurrent state after it, or -1 for none.

    No two tokens have the same. A slot is both source and target only for the last token of the
    one sequence that reads it.
    """
    last_keys: Tensor | None = None
    """For each token of an image, the index in its sequence of the image's last token; otherwise
    zero. Layers with `bidirectional_spans` let a token see that far ahead.
    """
    chunks: Sequence[Chunk] = ()
    """On a GPU, the step's long chunks. Only the host knows them, so no graph may follow them."""


class Layer(nn.Module):
    """A module with weights of its own. Until `load` it is only shapes, and takes no memory."""

    name = ""

    @property
    def names(self) -> list[str]:
        """The names of the checkpoint's modules that the layer reads."""
        return [self.name] if self.name else []

    @property
    def weight_count(self) -> int:
        raise NotImplementedError

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        return self.weight_count * dtype.itemsize

    def load(self, loader: Loader) -> None:
        raise NotImplementedError


class CachingLayer(Layer):
    """A layer that keeps something of each sequence from one step to the next.

    The layer states what it keeps, and the runner gives it the memory and a cache group. The group
    picks the layer's slots and page table out of a `Batch`.
    """

    @property
    def cache_spec(self) -> AnyCacheSpec:
        raise NotImplementedError

    def bind_cache(self, parts: Sequence[Tensor], group: int) -> None:
        """Take a `[pages, heads, page_size // ratio, head_size]` tensor for each of its parts."""
        raise NotImplementedError

    def copy_pages(self, pairs: Tensor) -> None:
        """For each int32 row `(s, t)` of `pairs`, copy page `s` of the cache to page `t`."""
        raise NotImplementedError


class RecurrentLayer(Layer):
    """A layer that keeps a state of fixed size for each sequence.

    The runner gives it a pool of slots. A `Batch` says which slots a step reads and writes.
    """

    states: Sequence[Tensor]
    """A contiguous float32 `[slots, *shape]` tensor for each shape of the spec."""

    @property
    def state_spec(self) -> StateSpec:
        raise NotImplementedError

    def bind_states(self, states: Sequence[Tensor]) -> None:
        self.states = states
