"""The routing ops: choosing each token's experts, and sorting the tokens by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

MAX_EXPERTS: int = _C.MAX_EXPERTS


class Routing(NamedTuple):
    """The experts that each token goes to, and their weights."""

    weights: Tensor
    """`[tokens, top_k]` float32."""
    ids: Tensor
    """`[tokens, top_k]` int32."""


class Blocks(NamedTuple):
    """Token-expert pairs, sorted into blocks of one expert each. Pair `p` is `ids.flatten()[p]`.

    The tensors are int32, and long enough for any routing.
    """

    pairs: Tensor
    """Sorted by expert, and then by number. Padding holds `ids.numel()`."""
    experts: Tensor
    """The expert of each block, and -1 after the last."""
    length: Tensor
    """One element: where in `pairs` the last block ends."""


@replaceable
def topk_softmax(
    logits: Tensor, top_k: int, *, renormalize: bool = True, expert_scales: Tensor | None = None
) -> Routing:
    """The `top_k` largest of `softmax(logits)` for `[tokens, experts]` logits, largest first.

    Of equals, the lower expert wins. If `renormalize`, each token's weights add up to one. They
    are then multiplied by their experts' float32 `expert_scales`, if given.
    """
    routing = _new_routing(logits, top_k)
    _C.topk_softmax(*routing, logits, renormalize, expert_scales)
    return routing


@replaceable
def topk_sigmoid(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
) -> Routing:
    """The `top_k` experts by `sigmoid(logits) + bias`, best first, as DeepSeek-V3 routes.

    Experts form up to 32 `groups` of neighbours, and only the `top_groups` whose best two add up to
    the most take part. Of equals, the lower wins. The float32 `bias` only chooses: weights are the
    sigmoids, divided by their sum if `renormalize`, times `scale`.
    """
    routing = _new_routing(logits, top_k)
    _C.topk_sigmoid(*routing, logits, bias, groups, top_groups, renormalize, scale)
    return routing


@replaceable
def topk_softplus(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
    scale: float = 1.0,
) -> Routing:
    """The `top_k` experts by `sqrt(softplus(logits)) + bias`, best first, as DeepSeek-V4 routes.

    With an int32 `[vocabulary, top_k]` `table` they are instead `table[token_ids]`. Either way the
    weights are those roots, without the float32 `bias`, and scaled to a sum of `scale`.
    """
    routing = _new_routing(logits, top_k)
    _C.topk_softplus(*routing, logits, bias, table, token_ids, scale)
    return routing


@replaceable
def moe_align_block_size(
    ids: Tensor, block_size: int, experts: int, *, num_tokens: Tensor | None = None
) -> Blocks:
    """Group the pairs of `[tokens, top_k]` int32 `ids` into blocks that each have one expert.

    A GPU takes `num_tokens`, one int32 in its memory, and leaves out the rows from there on.
    """
    # The most that any routing can fill. The kernel refuses sizes that make no sense.
    padding = min(ids.numel(), max(experts, 0)) * max(block_size - 1, 0)
    blocks = (ids.numel() + padding) // max(block_size, 1)
    sizes = blocks * max(block_size, 0), blocks, 1
    result = Blocks(*(torch.empty(size, dtype=torch.int32, device=ids.device) for size in sizes))
    _C.moe_align_block_size(*result, ids, experts, block_size, num_tokens)
    return result


def _new_routing(logits: Tensor, top_k: int) -> Routing:
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    shape, device = (*logits.shape[:1], top_k), logits.device
    weights = torch.empty(shape, dtype=torch.float32, device=device)
    return Routing(weights, torch.empty(shape, dtype=torch.int32, device=device))
