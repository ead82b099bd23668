"""Looking rows up in a table, which may be packed as a linear layer."""

from torch import Tensor

from octavo.ops.gemm.matmul import Packed, PackedLinear
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


@replaceable
def embed(
    out: Tensor,
    table: Tensor | Packed,
    ids: Tensor,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    """Write `scale * table[ids]` to `out`, or add it.

    `ids` is int32. `table` is `[rows, width]`, or the result of `pack_linear`, so that a tied
    output head needs no second copy. On a CPU that may be quantised.
    """
    if isinstance(table, Tensor):
        if not table.is_floating_point():
            raise ValueError(
                f"table must hold floats, not {table.dtype}; for a quantised one, pass all that "
                f"pack_linear returned, and not its weight"
            )
        _C.embed(out, table, ids, scale, accumulate, _C.Encoding.plain)
    elif isinstance(table, PackedLinear) and not table.gated and table.order is None:
        _C.embed(out, table.weight, ids, scale, accumulate, table.encoding)
    else:
        raise ValueError(
            "a table cannot be gated, have its columns reordered, or be quantised on a GPU; pass "
            "its dense matrix"
        )
