"""Embeddings of n-grams: a hash of each token's last few ids picks rows of one very large table."""

from torch import Tensor

from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

NGRAM_LENGTHS = range(2, _C.MAX_NGRAM + 1)
"""How many tokens the longest n-gram may have."""


@replaceable
def hash_ngrams(
    ids: Tensor,
    multipliers: Tensor,
    sizes: Tensor,
    offsets: Tensor,
    states: Tensor,
    query_starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    boundary: int,
) -> Tensor:
    """Each head's row for the n-gram that ends with each token, as int32 `[tokens, heads]`:

        offset + (ids[t] * multipliers[0] ^ ids[t - 1] * multipliers[1] ^ ...) % size

    `multipliers` is int64, and as long as the longest n-gram. `sizes` and `offsets` are int32
    `[heads]`, and equal runs of heads take the lengths from 2 up. An earlier `boundary` stands for
    all the ids before it, and for those before the sequence.

    The last four tensors are as in `octavo.ops.recurrent`. `states` is `[slots, longest - 1]`: one
    more than each of the last ids, oldest first. So ids must be below 2^24.
    """
    out = new_rows(ids, *sizes.shape)
    slots = states, query_starts, sources, targets
    _C.hash_ngrams(out, ids, multipliers, sizes, offsets, boundary, *slots)
    return out


@replaceable
def gather_rows(
    out: Tensor,
    table: Tensor,
    ids: Tensor,
    block_scales: Tensor | None = None,
    scale: float = 1.0,
    *,
    first: int = 0,
) -> None:
    """Write `scale * table[ids - first]` to `out`, and zeros for ids that are not in the table.

    `ids` is int32 `[tokens, heads]`, and `out` is `[tokens, heads, width]`, on a CPU in float32.
    `table` is `[rows, width]`, of floats or e4m3. With `block_scales`, e4m3 `[rows, width / 16]`,
    it is NVFP4 as checkpoints store it: uint8 `[rows, width / 2]`.
    """
    _C.gather_rows(out, table, block_scales, ids, first, scale)
