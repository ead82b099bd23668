"""Routing to experts. Each op fills its caller's buffers as vLLM's does, or returns new ones."""

from typing import Any, overload

import torch
from torch import Tensor

from octavo.ops.compat.adapt import expect_shape, indices
from octavo.ops.moe import routing
from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import registered


@registered("topk_weights", "topk_ids", "token_expert_indices", name="topk_softmax")
def _topk_softmax_into(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None:
    expect_shape("token_expert_indices", token_expert_indices, *topk_ids.shape)
    _C.topk_softmax(topk_weights, topk_ids, gating_output, renormalize, None)
    numbers = torch.arange(topk_ids.numel(), device=topk_ids.device)
    token_expert_indices.copy_(numbers.view(topk_ids.T.shape).T)


@registered("sorted_token_ids", "experts_ids", "num_tokens_post_pad", name="moe_align_block_size")
def _align_into(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None:
    blocks = routing.moe_align_block_size(indices(topk_ids), block_size, num_experts)
    for name, out, result, padding in (
        ("sorted_token_ids", sorted_token_ids, blocks.pairs, topk_ids.numel()),
        ("experts_ids", experts_ids, blocks.experts, -1),
    ):
        if out.ndim != 1 or len(out) < len(result):
            raise ValueError(f"{name} must have shape [{len(result)}] or be longer")
        out.fill_(padding)[: len(result)] = result
    num_tokens_post_pad.copy_(blocks.length[0])


@overload
def topk_softmax(
    logits: Tensor, top_k: int, *, renormalize: bool = True, expert_scales: Tensor | None = None
) -> routing.Routing: ...
@overload
def topk_softmax(
    topk_weights: Tensor,
    topk_ids: Tensor,
    token_expert_indices: Tensor,
    gating_output: Tensor,
    renormalize: bool = False,
) -> None: ...
def topk_softmax(*args: Any, **kwargs: Any) -> routing.Routing | None:
    """The largest `top_k` of each row's softmax, for `[tokens, experts]` logits, largest first.

    Results are `[tokens, top_k]`: float32 weights, int32 ids, and in vLLM's form int32 indices,
    which are `choice * tokens + token`. If `renormalize`, a token's weights add up to one.
    """
    if len(args) > 3 or "gating_output" in kwargs:
        return _topk_softmax_into(*args, **kwargs)
    return routing.topk_softmax(*args, **kwargs)


@overload
def moe_align_block_size(ids: Tensor, block_size: int, experts: int) -> routing.Blocks: ...
@overload
def moe_align_block_size(
    topk_ids: Tensor,
    num_experts: int,
    block_size: int,
    sorted_token_ids: Tensor,
    experts_ids: Tensor,
    num_tokens_post_pad: Tensor,
) -> None: ...
def moe_align_block_size(*args: Any, **kwargs: Any) -> routing.Blocks | None:
    """Group the pairs of `[tokens, top_k]` ids into blocks that each have one expert.

    vLLM's form takes the number of experts before the block size, and fills the three tensors of
    `Blocks`. `pairs + experts * (block_size - 1)` sorted ids, and their blocks, are always enough.
    """
    if len(args) > 5 or "num_tokens_post_pad" in kwargs:
        return _align_into(*args, **kwargs)
    return routing.moe_align_block_size(*args, **kwargs)
