"""The ops of layers that carry a state from token to token.

States are float32, and lie in the slots of a contiguous pool, `states`. Three int32 tensors tell
each op which to use:

- Sequence `s` has the rows `query_starts[s]:query_starts[s + 1]`, which may be none.
- It starts from slot `sources[s]`, or from zeros if that is negative.
- The state after row `t` goes to slot `targets[t]`, unless that is negative.

No two rows may have the same target. A slot may be both read and written only by one sequence,
whose last row then has it as its target. Results are uninitialised in rows of no sequence.

Parameters are float32, and so are the inputs on a CPU. There a row's result and the state after it
have the same bits however the sequence is cut into steps.
"""

import math

from torch import Tensor

from octavo.ops.rowwise import Activation, native_activation, new_rows
from octavo.ops.runtime.fallbacks import replaceable
from octavo.ops.runtime.native import _C

CONV_TAPS = range(2, _C.MAX_TAPS + 1)
"""The widths that a convolution may have."""

MAX_KEY_SIZE: int = _C.MAX_KEY_SIZE
"""The limit on the delta rule's key heads, and on Mamba-2's state size."""


@replaceable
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
    """A causal depthwise convolution: `output_gate * activation(conv(input_gate * x) + bias)`.

    `x` and the gates are `[tokens, channels]`. `weight` is `[taps, channels]`, with 2 to 4 taps, of
    which the last takes the token itself, and the others are `dilation` tokens apart. `states` is
    `[slots, (taps - 1) * dilation, channels]`: the last gated inputs, oldest first. `max_queries`,
    if not zero, promises that no sequence has more rows.
    """
    out = new_rows(x, *x.shape[1:])
    options = input_gate, output_gate, native_activation(activation), dilation, max_queries
    _C.causal_conv(out, x, weight, bias, *options, states, query_starts, sources, targets)
    return out


@replaceable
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
    """Gated DeltaNet's recurrence. With `q` and `k` scaled to length one, a head does

        S *= exp(-exp(a_log) * softplus(dt + dt_bias))
        S += sigmoid(beta) * outer(k, v - k @ S)
        out = q @ S / sqrt(key_size)

    `query` and `key` are `[tokens, key_heads, key_size]`, and consecutive heads share one. `value`
    and the result are `[tokens, heads, value_size]`, with an even size. `dt` and `beta`, Qwen's `a`
    and `b`, are `[tokens, heads]`. `states` is `[slots, heads, key_size, value_size]`.

    In Kimi's delta attention (KDA), `dt` and `dt_bias` have a last axis of `key_size`, and each row
    of `S` decays by itself. Its decay may have a negative `lower_bound`, and is then

        exp(lower_bound * sigmoid(exp(a_log) * (dt + dt_bias)))
    """
    out = new_rows(value, *value.shape[1:])
    parameters = a_log, dt_bias, None, 0.0, math.inf, lower_bound
    _C.scan(out, query, key, value, dt, beta, *parameters, states, query_starts, sources, targets)
    return out


@replaceable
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
    """Mamba-2's selective scan. With `step = clamp(softplus(dt + dt_bias), *dt_limit)`, a head does

        S = exp(-exp(a_log) * step) * S + step * outer(b, x)
        out = c @ S + d * x

    `x` and the result are `[tokens, heads, head_size]`, with an even size. `b` and `c` are
    `[tokens, groups, state_size]`, and consecutive heads share one. `dt` is `[tokens, heads]`.
    `states` is `[slots, heads, state_size, head_size]`. Errors call `x`, `b`, `c` and `d` the
    value, key, query and skip.
    """
    out = new_rows(x, *x.shape[1:])
    parameters = a_log, dt_bias, d, *dt_limit, 0.0
    _C.scan(out, c, b, x, dt, None, *parameters, states, query_starts, sources, targets)
    return out
