"""The references of the ops that keep a state for each sequence, and of n-gram tables."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.reference.rowwise import activate
from octavo.ops.rowwise import Activation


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
