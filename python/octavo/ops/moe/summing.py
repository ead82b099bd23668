"""The last step of a mixture of experts whose experts have run apart, as on several ranks."""

from torch import Tensor

from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C


@replaceable
def sum_experts(
    products: Tensor,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    experts: int = 0,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of its `[tokens, choices, width]` products.

    A product whose id is not in `range(experts)` is not read. The other arguments are those of
    `fused_moe`, and on a CPU so is every bit of the result.
    """
    out = new_rows(products, *products.shape[2:])
    _C.sum_experts(out, products, weights, ids, experts, shared, shared_gate)
    return out
