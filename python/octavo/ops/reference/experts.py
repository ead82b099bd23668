"""The references of routing, and of a mixture of experts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.moe.experts import ClampedSwiGLU
from octavo.ops.moe.routing import Blocks, Routing
from octavo.ops.quant.weights import Weight
from octavo.ops.reference.products import linear
from octavo.ops.rowwise import Activation


def topk_softmax(
    logits: Tensor, top_k: int, *, renormalize: bool = True, expert_scales: Tensor | None = None
) -> Routing:
    ids = logits.argsort(descending=True, stable=True)[:, :top_k]
    weights = logits.double().softmax(-1).gather(1, ids)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)
    if expert_scales is not None:
        weights *= expert_scales[ids]
    return Routing(weights.float(), ids.int())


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
    sigmoids = logits.double().sigmoid()
    scores = (sigmoids + (0 if bias is None else bias)).unflatten(1, (groups, -1))
    if top_groups < groups:
        order = scores.topk(2).values.sum(-1).argsort(descending=True, stable=True)
        scores = scores.masked_fill(order.argsort()[..., None] >= top_groups, -torch.inf)
    ids = scores.flatten(1).argsort(descending=True, stable=True)[:, :top_k]
    weights = sigmoids.gather(1, ids)
    if renormalize:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    return Routing((weights * scale).float(), ids.int())


def topk_softplus(
    logits: Tensor,
    top_k: int,
    bias: Tensor | None = None,
    *,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
    scale: float = 1.0,
) -> Routing:
    roots = F.softplus(logits.double()).sqrt()
    best = (roots + (0 if bias is None else bias)).argsort(descending=True, stable=True)[:, :top_k]
    ids = best if table is None else table[token_ids].long()
    weights = roots.gather(1, ids)
    return Routing((weights / (weights.sum(-1, keepdim=True) + 1e-20) * scale).float(), ids.int())


def moe_align_block_size(
    ids: Tensor, block_size: int, experts: int, *, num_tokens: Tensor | None = None
) -> Blocks:
    count = ids.numel()
    room = (count + min(count, experts) * (block_size - 1)) // block_size
    pairs, owners = ids.new_full((room, block_size), count), ids.new_full((room,), -1)
    chosen, used = ids[: None if num_tokens is None else int(num_tokens)].flatten(), 0
    for expert in chosen[(chosen >= 0) & (chosen < experts)].unique():
        for block in (chosen == expert).nonzero()[:, 0].split(block_size):
            pairs[used, : len(block)], owners[used] = block, expert
            used += 1
    return Blocks(pairs.flatten(), owners, ids.new_tensor([used * block_size]))


def fused_moe(
    x: Tensor,
    experts: Sequence[tuple[Weight, Weight]],
    weights: Tensor,
    ids: Tensor,
    activation: Activation | ClampedSwiGLU = "silu",
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    gated: bool = True,
    biases: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`pack_experts` and `fused_moe` in one: each of `experts` is its `gate_up` and its `down`."""
    out = torch.zeros_like(x, dtype=torch.float64)
    if shared is not None:
        out += shared if shared_gate is None else shared_gate.double().sigmoid() * shared
    for expert, (gate_up, down) in enumerate(experts):
        tokens, choices = (ids == expert).nonzero().T
        up_bias, down_bias = (bias[expert] for bias in biases) if biases else (None, None)
        if isinstance(activation, ClampedSwiGLU):
            limit, alpha, beta = activation
            gate, up = linear(x[tokens].double(), gate_up, up_bias).clamp(max=limit).chunk(2, -1)
            hidden = (gate * (alpha * gate).sigmoid() * (up.clamp(min=-limit) + beta)).to(x.dtype)
        else:
            hidden = linear(x[tokens], gate_up, up_bias, activation, gated=gated)
        y = linear(hidden.double(), down, down_bias)
        out.index_add_(0, tokens, weights[tokens, choices, None] * y)
    return out.to(x.dtype)


def sum_experts(
    products: Tensor,
    weights: Tensor | None = None,
    ids: Tensor | None = None,
    experts: int = 0,
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    terms = products.double() * (1 if weights is None else weights[..., None])
    if ids is not None:
        terms = terms.where(((ids >= 0) & (ids < experts))[..., None], 0)
    out = terms.sum(1)
    if shared is not None:
        out += shared if shared_gate is None else shared_gate.double().sigmoid() * shared
    return out.to(products.dtype)
