"""The embedding op: it looks rows up in a table, which may be packed as a linear layer."""

from torch import Tensor

from octavo.ops.gemm.packed import PackedLinear
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


@replaceable
def embed(
    out: Tensor,
    table: Tensor | PackedLinear,
    ids: Tensor,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    """Write `scale * table[ids]` to `out`, or add it.

    `ids` is int32. `table` is `[rows, width]`, or the result of `pack_linear`, so that a tied
    output head needs no second copy. That may be of blocks, or on a CPU quantised in any way.
    """
    if not isinstance(table, Tensor):
        table.embed(out, ids, scale, accumulate)
    elif table.is_floating_point():
        _C.embed(out, table, ids, scale, accumulate, _C.Encoding.plain)
    else:
        raise ValueError(
            f"table must hold floats, not {table.dtype}; for a quantised one, pass all that "
            f"pack_linear returned, and not its weight"
        )
