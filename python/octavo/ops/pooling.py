"""Pooling each group of neighbouring tokens into one cached entry."""

from torch import Tensor

from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

MAX_POOLED_WIDTH: int = _C.MAX_POOLED_WIDTH


@replaceable
def pool_groups(
    values: Tensor,
    gates: Tensor | None,
    pending: Tensor,
    entries: Tensor,
    positions: Tensor,
    pending_slots: Tensor,
    entry_slots: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    *,
    position_bias: Tensor | None = None,
    overlap: bool = False,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    cos_sin: Tensor | None = None,
    step_angles: bool = False,
    interleaved: bool = False,
    trailing: bool = False,
) -> None:
    """Keep each token's inputs in `pending`, and write the entry of each group that a token ends.

    `entries` is `[pages, 1, page_size // ratio, width]`, and a group is `ratio` tokens. `pending`
    is `[pages, 1, page_size, columns]`, with room for a token's values, gates and `step_angles`.
    `page_table` lists its pages. A token's slot in either is `page * page_size + offset`, and one
    with a negative slot writes nothing. `entries` may be FP8, without a scale.

    An entry is the mean of its group's `[tokens, width]` `values`. With `gates` it is their sum
    under `softmax(gates + position_bias)`, which runs over the tokens for each channel apart. With
    `overlap` these three are twice as wide: the first half joins the next group's entry.

    An RMSNorm follows if there is a `norm_weight`, and then a rotation of the first channels, or
    the `trailing` ones, by the angles of the group's first token. Those are the row of `cos_sin`
    for its position or, with `step_angles`, the row that it had in its step.
    """
    pooling = values, gates, position_bias, overlap, norm_weight, eps
    rotation = cos_sin, step_angles, interleaved, trailing
    places = positions, pending_slots, entry_slots, page_table, query_starts
    _C.pool_groups(*pooling, *rotation, pending, entries, *places)
