"""Hashed n-gram embeddings, which some blocks add to their residual streams."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.collectives import ParallelState
from octavo.layers.gated_streams import ValueInjection
from octavo.layers.ngrams import NgramHash, NgramTable
from octavo.layers.recurrent import CausalConv
from octavo.models.blocks.branch import Branch
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.config.hf import unsupported
from octavo.weights.formats import Quantization
from octavo.weights.tables import ELEMENT_BYTES

_MOST_ROWS = 2**31 - 1
_MOST_IDS = 2**24  # A state is float32.


@dataclass(frozen=True, kw_only=True)
class NgramSpec:
    """The sizes of a model's n-gram embeddings."""

    layers: tuple[int, ...]
    """The blocks that have them."""
    longest: int
    heads_per_length: int
    width: int
    """Of all heads' rows together."""
    least_rows: int
    """Each head of each block in turn has as many rows as the next prime from here on."""
    row_multiple: int
    """A block's table is padded to a multiple of this."""
    boundary: int
    """The token across which no n-gram reaches."""
    kernel_size: int
    stored: str | None = None
    """The tables' type, if the config says that they are quantised."""

    def __post_init__(self) -> None:
        if self.longest not in ops.NGRAM_LENGTHS:
            raise unsupported("ngram_size", self.longest, f"2 to {ops.NGRAM_LENGTHS[-1]}")
        if self.row_multiple < 1:
            setting = "make_ngram_vocab_size_divisible_by"
            raise unsupported(setting, self.row_multiple, "a positive number")
        if self.stored not in (None, *ELEMENT_BYTES):
            raise unsupported("ple_embedding_dtype", self.stored, ", ".join(ELEMENT_BYTES))

    def sizes(self, layer: int) -> list[int]:
        """How many rows each head of a block has."""
        heads = (self.longest - 1) * self.heads_per_length
        first, base = self.layers.index(layer) * heads, min(self.least_rows, _MOST_ROWS)
        sizes = list(islice(_primes_from(base), first, first + heads))
        if sum(sizes) > _MOST_ROWS:
            raise unsupported("ngram_vocab_size_base", self.least_rows, "tables of under 2^31 rows")
        return sizes


class NgramEmbedding(Branch):
    """A row of one table for each head's hash of a token's last ids. Sharded by rows."""

    def __init__(self, builder: BlockBuilder, spec: NgramSpec) -> None:
        super().__init__()
        if (vocabulary := builder.architecture.vocab_size) > _MOST_IDS:
            raise unsupported("vocab_size", vocabulary, "up to 2^24, with n-gram embeddings")
        name, sizes = builder.prefix + "ple.ple_embedding", spec.sizes(builder.layer)
        rows = -(-sum(sizes) // spec.row_multiple) * spec.row_multiple
        self.hash = NgramHash(name, spec.longest, sizes, spec.boundary)
        self.table = NgramTable(
            f"{name}.ngram_embedding", rows, spec.width // len(sizes), spec.stored
        )

    def forward(self, batch: Batch) -> Tensor:
        return self.table(self.hash(batch))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        rows = self.table.rows
        return f"the table of n-grams has only {rows} rows" if rows < shards else None

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        self.table.held = parallel.local_range(self.table.rows)


class NgramInjection(nn.Module):
    """Adds a value made of a token's embedding to each stream, as far as that matches its key, and
    then a dilated convolution over the values of the last tokens. Every rank holds it whole.
    """

    def __init__(self, builder: BlockBuilder, spec: NgramSpec, streams: int) -> None:
        super().__init__()
        a, name = builder.architecture, builder.prefix + "ple"
        self._sizes = streams * a.hidden_size, a.hidden_size
        norms = f"{name}.norm_query", f"{name}.norm_key", f"{name}.norm_conv"
        self.projection = builder.linear(
            ("ple.key_proj", "ple.value_proj"), spec.width, *self._sizes
        )
        self.inject = ValueInjection(norms, streams, a.hidden_size, a.norm)
        self.conv = CausalConv(
            f"{name}.conv1d", self._sizes[0], spec.kernel_size, "silu", dilation=spec.longest
        )

    def forward(self, streams: Tensor, embedding: Tensor, batch: Batch) -> None:
        added = self.inject(streams, *self.projection(embedding).split(self._sizes, dim=1))
        ops.copy(streams, self.conv(added, batch), accumulate=True)


def _primes_from(start: int) -> Iterator[int]:
    return (n for n in count(max(start, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))
