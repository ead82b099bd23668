"""Embeddings of n-grams: the hash of a token's last few ids, and the table that it indexes."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from octavo import ops
from octavo.core.cache_spec import StateSpec
from octavo.layers.base import Batch, Layer, RecurrentLayer
from octavo.ops.runtime.devices import activation_dtype
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError
from octavo.weights.tables import ELEMENT_BYTES, stored_type


class NgramHash(RecurrentLayer):
    """`ops.hash_ngrams`, whose state is a sequence's last ids. The heads have these `sizes`."""

    def __init__(self, name: str, longest: int, sizes: Sequence[int], boundary: int) -> None:
        super().__init__()
        self.name = name
        self.longest = longest
        self.sizes = list(sizes)
        self.boundary = boundary

    @property
    def weight_count(self) -> int:
        return self.longest + 2 * len(self.sizes)

    @property
    def state_spec(self) -> StateSpec:
        return StateSpec(((self.longest - 1,),))

    def load(self, loader: Loader) -> None:
        multipliers = loader.integers(f"{self.name}.layer_multipliers", self.longest)
        offsets = [0, *accumulate(self.sizes[:-1])]
        layout = {"ngram_heads_vocab_sizes": self.sizes, "ngram_heads_offsets": offsets}
        for suffix, expected in layout.items():
            stored = loader.integers(f"{self.name}.{suffix}", len(expected)).tolist()
            if stored != expected and not loader.checkpoint.is_dummy:
                raise LoadError(
                    f"tensor {self.name}.{suffix} is {stored}, but config.json implies {expected}. "
                    f"The two must come from the same model."
                )
        heads = torch.tensor([self.sizes, offsets], dtype=torch.int32, device=loader.device)
        self.constants = multipliers.to(loader.device), heads[0], heads[1]

    def forward(self, batch: Batch) -> Tensor:
        slots = self.states[0], batch.query_starts, batch.state_sources, batch.state_targets
        return ops.hash_ngrams(batch.token_ids, *self.constants, *slots, boundary=self.boundary)


class NgramTable(Layer):
    """A table of which a rank holds only some rows, as they are stored. It gives zeros for others.

    `stored` is the key of `ELEMENT_BYTES` that the model's config gives it, if any.
    """

    def __init__(self, name: str, rows: int, width: int, stored: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.rows = rows
        self.width = width
        self.stored = stored
        self.held = range(rows)

    @property
    def weight_count(self) -> int:
        return len(self.held) * self.width

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        stored = self.stored or stored_type(self.name, quantization) or ""
        return int(self.weight_count * ELEMENT_BYTES.get(stored, dtype.itemsize))

    def load(self, loader: Loader) -> None:
        self.table = loader.table(self.name, self.rows, self.width, self.held)
        self._dtype = activation_dtype(loader.dtype, loader.device)

    def forward(self, ids: Tensor) -> Tensor:
        """The rows of each token's `[tokens, heads]` ids, side by side."""
        out = torch.empty(*ids.shape, self.width, dtype=self._dtype, device=ids.device)
        values, block_scales, scale = self.table
        ops.gather_rows(out, values, ids, block_scales, scale, first=self.held.start)
        return out.flatten(1)
