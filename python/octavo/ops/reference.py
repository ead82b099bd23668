"""Each op in plain torch, with the op's own signature: slow, in float64, and easy to check."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.attention import KVCache
from octavo.ops.gemm.packed import PackedLinear
from octavo.ops.lora import Pair, Segments
from octavo.ops.moe.experts import ClampedSwiGLU
from octavo.ops.moe.routing import Blocks, Routing
from octavo.ops.quant.weights import Weight, dequantize
from octavo.ops.references.gated_streams import add_to_streams as add_to_streams
from octavo.ops.references.gated_streams import gated_sum as gated_sum
from octavo.ops.references.gated_streams import inject_value as inject_value
from octavo.ops.references.gated_streams import norm_streams as norm_streams
from octavo.ops.references.pooling import pool_groups as pool_groups
from octavo.ops.references.sparse import attend_rows as attend_rows
from octavo.ops.references.sparse import select_entries as select_entries
from octavo.ops.references.streams import collapse_streams as collapse_streams
from octavo.ops.references.streams import read_streams as read_streams
from octavo.ops.references.streams import write_streams as write_streams
from octavo.ops.rowwise import Activation
from octavo.ops.sampling import Logprobs

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_SCORES_AT_ONCE = 1 << 24  # Bounds the memory of attention over a long context.


def embed(
    out: Tensor,
    table: Tensor | PackedLinear,
    ids: Tensor,
    *,
    scale: float = 1.0,
    accumulate: bool = False,
) -> None:
    """A packed table must be a GPU's, whose matrix is not rearranged."""
    rows = (table if isinstance(table, Tensor) else table.tensors()[0])[ids]
    out.copy_(scale * rows.double() + (out if accumulate else 0))


def copy(out: Tensor, x: Tensor, *, accumulate: bool = False) -> None:
    out.copy_(x.double() + (out if accumulate else 0))


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float,
    center: bool = False,
    residual: Tensor | None = None,
    branch_scale: float = 1.0,
) -> Tensor:
    if residual is not None:
        x = residual.copy_(residual + branch_scale * x.double())
    y = x.double()
    if center:
        y = y - y.mean(-1, keepdim=True)
    y = y * (y.square().mean(-1, keepdim=True) + eps).rsqrt() * weight
    return (y if bias is None else y + bias).to(x.dtype)


def mean_squares(x: Tensor, split: int) -> Tensor:
    parts = x.double().square().tensor_split([split], dim=1)
    return torch.stack([part.mean(1) for part in parts], 1).float()


def norm_by_squares(
    x: Tensor, squares: Tensor, weight: Tensor, split: int, *, eps: float, ranks: int = 1
) -> None:
    part = (torch.arange(x.shape[1], device=x.device) >= split).long()
    x.copy_(x * (squares.double()[:, part] / ranks + eps).rsqrt() * weight)


def activate(x: Tensor, activation: Activation, *, gated: bool = False) -> Tensor:
    gate, up = x.double().chunk(2, -1) if gated else (x.double(), 1)
    return (_ACTIVATIONS[activation](gate) * up).to(x.dtype)


def clamped_swiglu(x: Tensor, limit: float, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    gate, up = x.double().clamp(max=limit).chunk(2, -1)
    return (gate * (alpha * gate).sigmoid() * (up.clamp(min=-limit) + beta)).to(x.dtype)


def apply_gate(x: Tensor, gate: Tensor, activation: Activation = "sigmoid") -> Tensor:
    return (x * activate(gate.double(), activation)).to(x.dtype)


def gated_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float,
    gate_first: bool = False,
    activation: Activation = "silu",
) -> Tensor:
    if gate_first:
        return norm(apply_gate(x.double(), gate, activation), weight, eps=eps).to(x.dtype)
    return apply_gate(norm(x.double(), weight, eps=eps), gate, activation).to(x.dtype)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    *,
    gated: bool = False,
) -> Tensor:
    """`pack_linear` and `linear` in one."""
    y = F.linear(x.double(), dequantize(weight).double(), None if bias is None else bias.double())
    return activate(y, activation, gated=gated).to(x.dtype)


def grouped_linear(x: Tensor, matrices: Sequence[Weight]) -> Tensor:
    """`pack_grouped` and `grouped_linear` in one."""
    return torch.stack([linear(x[:, group], matrix) for group, matrix in enumerate(matrices)], 1)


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


def rotate_and_cache(
    query: Tensor | None,
    key: Tensor,
    value: Tensor | None = None,
    *,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    interleaved: bool = False,
    cache: KVCache | None = None,
    slots: Tensor | None = None,
    normalize_values: bool = False,
) -> None:
    if value is not None:  # A copy, since it may be the key.
        value = value.to(torch.float64, copy=True)
        if normalize_values:
            value *= value.square().mean(-1, keepdim=True).add(eps).rsqrt()
    for heads, weight in zip((query, key), norm_weights or (None, None), strict=True):
        if heads is None:
            continue
        x = heads.double() if weight is None else norm(heads.double(), weight, eps=eps)
        if cos_sin is not None:
            _rotate(x, cos_sin[positions], interleaved)
        heads.copy_(x)
    if cache is not None:
        assert value is not None and slots is not None
        kept, page_size = slots >= 0, cache.keys.shape[2]
        stored = key.where(~value.isnan(), value), value.where(~value.isnan(), 0)
        for (target, scales), source in zip(_with_scales(cache), stored, strict=True):
            limit = torch.finfo(target.dtype).max
            rows = (source[kept].double() / scales).clamp(-limit, limit).to(target.dtype)
            target[slots[kept] // page_size, :, slots[kept] % page_size] = rows


def rotate_rows(
    x: Tensor,
    out: Tensor | None = None,
    *,
    norm_size: int = 0,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = False,
    eps: float = 1e-6,
    positions: Tensor | None = None,
    cos_sin: Tensor | None = None,
    rotary_start: int = 0,
    interleaved: bool = False,
    inverse: bool = False,
    cache: Tensor | None = None,
    cache_scales: Tensor | None = None,
    slots: Tensor | None = None,
) -> None:
    y = x.to(torch.float64, copy=True)
    if norm_size:
        weight = y.new_ones(norm_size) if weight is None else weight
        y[..., :norm_size] = norm(y[..., :norm_size], weight, bias, eps=eps, center=center)
    if cos_sin is not None:
        _rotate(y[..., rotary_start:], cos_sin[positions], interleaved, inverse)
    if out is not None:
        out.copy_(y)
    if cache is not None:
        assert slots is not None
        kept, entries, limit = slots[slots >= 0], cache.shape[2], torch.finfo(cache.dtype).max
        rows = y[slots >= 0] / (1 if cache_scales is None else cache_scales[:, None])
        cache[kept // entries, :, kept % entries] = rows.clamp(-limit, limit).to(cache.dtype)


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool, inverse: bool = False) -> None:
    """Turn the first channels of float64 heads in place, by each token's row of `cos_sin`."""
    turn = torch.complex(*cos_sin.double()[:, None].chunk(2, -1))
    part = x[..., : cos_sin.shape[1]]
    a, b = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(a, b) * (turn.conj() if inverse else turn)
    a.copy_(turned.real)
    b.copy_(turned.imag)


def attention(
    query: Tensor,
    cache: KVCache,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    last_keys: Tensor | None = None,
    max_queries: int = 0,
    tickets: Tensor | None = None,
) -> Tensor:
    out = torch.zeros_like(query)
    _, kv_heads, page_size, _ = cache.keys.shape
    starts = query_starts.tolist()
    for pages, start, end, length in zip(
        page_table, starts[:-1], starts[1:], lengths.tolist(), strict=True
    ):
        if start == end:
            continue
        first = length - (end - start)
        at = torch.arange(max(first - window + 1, 0) if window else 0, length, device=query.device)
        keys, values = (
            stored[pages[at // page_size], :, at % page_size].double().mul(scales)
            for stored, scales in _with_scales(cache)
        )
        step = max(_SCORES_AT_ONCE // max(query.shape[1] * len(at), 1), 1)
        for rows in torch.arange(start, end, device=query.device).split(step):
            groups = query[rows].double().unflatten(1, (kv_heads, -1))
            scores = torch.einsum("qhgd,khd->hgqk", groups, keys) * scale
            ahead = at - (rows - start + first)[:, None]
            if soft_cap:
                scores = soft_cap * torch.tanh(scores / soft_cap)
            if alibi_slopes is not None:
                scores += alibi_slopes.double().view(kv_heads, -1, 1, 1) * ahead
            if causal:
                in_span = False if last_keys is None else at <= last_keys[rows, None]
                scores.masked_fill_(~((ahead <= 0) | in_span), -torch.inf)
            if window:
                scores.masked_fill_(ahead <= -window, -torch.inf)
            if sinks is not None:
                column = sinks.double().view(kv_heads, -1, 1, 1).expand(-1, -1, len(rows), 1)
                scores = torch.cat([scores, column], -1)
            attended = torch.einsum("hgqk,khd->qhgd", scores.softmax(-1)[..., : len(at)], values)
            out[rows] = attended.flatten(1, 2).to(out.dtype)
    return out


def copy_pages(target: KVCache, source: KVCache, pairs: Tensor) -> None:
    target.keys[pairs[:, 1]] = source.keys[pairs[:, 0]]
    target.values[pairs[:, 1]] = source.values[pairs[:, 0]]


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    query_starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    activation: Activation = "identity",
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    dilation: int = 1,
    max_queries: int = 0,
) -> Tensor:
    inputs = x.double() * (1 if input_gate is None else input_gate)

    def advance(state: Tensor, t: int) -> tuple[Tensor, Tensor]:
        window = torch.cat([state, inputs[t, None]])
        y = activate(
            (window[::dilation] * weight).sum(0) + (0 if bias is None else bias), activation
        )
        return window[1:], y * (1 if output_gate is None else output_gate[t])

    return _recur(advance, x, states, query_starts, sources, targets)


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
    factors, per_length = multipliers.tolist(), len(sizes) // states.shape[1]

    def advance(state: Tensor, t: int) -> tuple[Tensor, Tensor]:
        mixed, ended, hashes = int(ids[t]) * factors[0], False, []
        for earlier, factor in zip((state.flip(0) - 1).int().tolist(), factors[1:], strict=True):
            ended |= earlier in (-1, boundary)
            mixed ^= (boundary if ended else earlier) * factor
            hashes += [mixed % 2**64] * per_length
        rows = [each % size for each, size in zip(hashes, sizes.tolist(), strict=True)]
        return torch.cat([state[1:], ids[t, None] + 1]), offsets + offsets.new_tensor(rows)

    like = ids.new_empty(len(ids), len(sizes))
    return _recur(advance, like, states, query_starts, sources, targets)


def gather_rows(
    out: Tensor,
    table: Tensor,
    ids: Tensor,
    block_scales: Tensor | None = None,
    scale: float = 1.0,
    *,
    first: int = 0,
) -> None:
    rows = (ids - first).clamp(0, len(table) - 1)
    values = table[rows].double()
    if block_scales is not None:
        codes = torch.stack([table[rows] & 15, table[rows] >> 4], -1).flatten(2).long()
        levels = values.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * (1 - (codes >> 3) * 2)
        values = levels * block_scales[rows].double().repeat_interleave(16, -1)
    out.copy_(scale * values * (rows == ids - first)[..., None])


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dt: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
    query_starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    lower_bound: float = 0.0,
) -> Tensor:
    q, k = (_for_each_head(x, value) for x in (query, key))
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    rate, x = a_log.double().exp()[:, None], torch.atleast_3d(dt.double() + dt_bias)
    decay = (lower_bound * (rate * x).sigmoid() if lower_bound else -rate * F.softplus(x)).exp()

    def advance(state: Tensor, t: int) -> tuple[Tensor, Tensor]:
        state = state * decay[t, ..., None]
        change = beta[t, :, None].double().sigmoid() * (value[t] - (k[t] * state).sum(1))
        state = state + k[t] * change[:, None]
        return state, (q[t] * state).sum(1) / math.sqrt(key.shape[2])

    return _recur(advance, value, states, query_starts, sources, targets)


def mamba2_scan(
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    d: Tensor,
    states: Tensor,
    query_starts: Tensor,
    sources: Tensor,
    targets: Tensor,
    *,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    b, c = _for_each_head(b, x), _for_each_head(c, x)
    step = F.softplus(dt.double() + dt_bias).clamp(*dt_limit)[..., None, None]
    decay = (-a_log.double().exp()[:, None, None] * step).exp()

    def advance(state: Tensor, t: int) -> tuple[Tensor, Tensor]:
        state = decay[t] * state + step[t] * b[t] * x[t, :, None]
        return state, (c[t] * state).sum(1) + d[:, None].double() * x[t]

    return _recur(advance, x, states, query_starts, sources, targets)


Adapters = Sequence[Sequence[Pair | None]]
"""The stand-in for an `AdapterBank`: the pairs that were written to each slot."""


def lora_shrink(x: Tensor, adapters: Adapters, segments: Segments) -> Tensor:
    """The result has NaN wherever the op leaves it uninitialised."""
    widest = max(sum(len(pair[0]) for pair in pairs if pair) for pairs in adapters)
    low = torch.full((len(x), widest), torch.nan)
    for rows, _, ranks, (a, _) in _adapted_parts(adapters, segments):
        low[rows, ranks] = (x[rows].double() @ a.double().T).float()
    return low


def lora_lookup(ids: Tensor, adapters: Adapters, segments: Segments) -> Tensor:
    entries = next(pair[0].shape[1] for pairs in adapters for pair in pairs if pair)
    return lora_shrink(F.one_hot(ids.long(), entries), adapters, segments)


def lora_expand(
    out: Tensor, low: Tensor, adapters: Adapters, segments: Segments, parts: Sequence[int]
) -> None:
    for rows, index, ranks, (_, b) in _adapted_parts(adapters, segments):
        part = out.split(list(parts), dim=1)[index]
        part[rows] = (part[rows] + low[rows, ranks].double() @ b.double().T).to(out.dtype)


def penalize(
    logits: Tensor,
    history: Tensor,
    slots: Tensor,
    prompt_lengths: Tensor,
    lengths: Tensor,
    repetition: Tensor,
    presence: Tensor,
    frequency: Tensor,
) -> None:
    for r, row in enumerate(logits):
        seen = history[slots[r], : lengths[r]]
        row[seen] = torch.where(row > 0, row / repetition[r], row * repetition[r])[seen]
        counts = seen[prompt_lengths[r] :].bincount(minlength=len(row))
        row -= frequency[r] * counts + presence[r] * (counts > 0)


def sample(
    logits: Tensor,
    temperature: Tensor,
    min_p: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
    positions: Tensor,
    history: Tensor | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    tokens = []
    for r, row in enumerate(_nan_as_infinity(logits).cpu()):
        if not row.max().isfinite():
            tokens.append(-1)
        elif temperature[r] == 0:
            tokens.append(int(row.argmax()))
        else:
            p = (row / float(temperature[r])).softmax(-1)
            p[p < float(min_p[r]) * p.max()] = 0
            ranked, order = row.sort(descending=True)
            if 0 < top_k[r] < len(row):
                p[row < ranked[int(top_k[r]) - 1]] = 0
            if top_p[r] < 1:
                short = p[order].cumsum(0) < float(top_p[r]) * p.sum()
                p[row < ranked[short.sum()]] = 0
            u = _noise(int(seeds[r]), int(positions[r]), len(row))
            tokens.append(int((p / -torch.log1p(-u)).argmax()))
    sampled = torch.tensor(tokens, dtype=torch.int32, device=logits.device)
    if history is not None:
        history[slots, positions] = sampled.clamp(min=0)
    return sampled


def logprobs(logits: Tensor, targets: Tensor, count: int) -> Logprobs:
    logits = _nan_as_infinity(logits)
    scores = logits.log_softmax(-1).float()
    top = logits.argsort(descending=True, stable=True)[:, :count]
    own = targets.long()[:, None]
    ranks = (logits > logits.gather(1, own)).sum(1) + 1
    return Logprobs(scores.gather(1, own)[:, 0], ranks.int(), top.int(), scores.gather(1, top))


def _recur(
    advance: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    like: Tensor,
    states: Tensor,
    query_starts: Tensor,
    sources: Tensor,
    targets: Tensor,
) -> Tensor:
    """Take each sequence through `advance(state, row)`, which gives a new state and a result."""
    out, slots = torch.zeros_like(like), targets.tolist()
    for (start, end), source in zip(pairwise(query_starts.tolist()), sources.tolist(), strict=True):
        fresh = source < 0 or start == end
        state = (states.new_zeros(states.shape[1:]) if fresh else states[source]).double()
        for row in range(start, end):
            state, out[row] = advance(state, row)
            if slots[row] >= 0:
                states[slots[row]] = state
    return out


def _for_each_head(keys: Tensor, values: Tensor) -> Tensor:
    """Keys or queries as `[tokens, heads, key_size, 1]`."""
    return keys.double().repeat_interleave(values.shape[1] // keys.shape[1], 1)[..., None]


def _adapted_parts(
    adapters: Adapters, segments: Segments
) -> Iterator[tuple[Tensor, int, slice, Pair]]:
    """For each pair: its slot's tokens, the number of its part, and its columns of `low`."""
    for slot, pairs in enumerate(adapters):
        rows, first = segments.rows[segments.starts[slot] : segments.starts[slot + 1]].long(), 0
        for index, pair in enumerate(pairs):
            if pair:
                yield rows, index, slice(first, first + len(pair[0])), pair
                first += len(pair[0])


def _with_scales(cache: KVCache) -> list[tuple[Tensor, Tensor | int]]:
    scales = (1, 1) if cache.scales is None else cache.scales[..., None].unbind()
    return [(cache.keys, scales[0]), (cache.values, scales[1])]


def _nan_as_infinity(logits: Tensor) -> Tensor:
    return logits.double().masked_fill(logits.isnan(), torch.inf)


def _noise(seed: int, position: int, vocabulary: int) -> Tensor:
    """The uniform numbers of `csrc/core/noise.h`."""

    def mix64(x: int) -> int:
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    high, low = divmod(mix64(mix64(seed) + position), 2**32)
    x: Any = np.arange(vocabulary, dtype=np.uint32) ^ np.uint32(low)
    for addend in 0, high:
        x = x + np.uint32(addend)
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        x = x ^ x >> 16
    return torch.from_numpy(((x >> 1) + 0.5) / 2**31)
