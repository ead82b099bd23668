"""The trials of the ops that keep a state for each sequence."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo.ops.checks.compare import Trial
from octavo.ops.checks.trials.inputs import Inputs, named

_STEP_ROWS = 22


def _states(make: Inputs, *shape: int) -> tuple[Tensor, ...]:
    """The last arguments of a recurrent op: a decode, a fresh chunk with a snapshot, and drafts."""
    targets = [0, *[-1] * 9, 2, *[-1] * 8, 3, 4, 1]
    slots = map(make.tensor, ([0, 1, _STEP_ROWS - 2, _STEP_ROWS], [0, -1, 1], targets))
    return make.floats(5, *shape, dtype=torch.float32), *slots


def causal_conv(taps: int, gated: bool, make: Inputs, dilation: int = 1) -> Trial:
    x, before, after = make.rows(_STEP_ROWS, 3 * 72).chunk(3, 1)
    weight, bias = make.parameters(taps, 72), make.parameters(72)
    options = {"input_gate": before, "output_gate": after} if gated else {"activation": "silu"}
    states = _states(make, (taps - 1) * dilation, 72)
    return named("causal_conv", x, weight, bias, *states, dilation=dilation, **options)


def hash_ngrams(make: Inputs) -> Trial:
    ids = make.tensor([7 * token % 5 * 50_000 for token in range(_STEP_ROWS)])
    multipliers = make.tensor([3**27, 5**19, 7**15], torch.int64)
    sizes, offsets = make.tensor([[20_000_003, 11, 101, 997], [0, 3 * 10**7, 10**8, 10**9]])
    states, *slots = _states(make, 2)
    states = states.mul(999).abs().round()
    return named("hash_ngrams", ids, multipliers, sizes, offsets, states, *slots, boundary=50_000)


def scan(op: str, key_size: int, value_size: int, make: Inputs) -> Trial:
    """A trial of `gated_delta_rule` or `mamba2_scan`, in which two heads share a key."""
    query, key = (make.rows(_STEP_ROWS, key_size)[:, None] for _ in "qk")
    value = make.rows(_STEP_ROWS, 2 * value_size).unflatten(1, (2, -1))
    dt, beta = make.rows(_STEP_ROWS, 4).chunk(2, 1)
    a_log, dt_bias, skip = make.parameters(2) - 2, make.parameters(2), make.parameters(2)
    states = _states(make, 2, key_size, value_size)
    if op == "mamba2_scan":
        return named(op, value, key, query, dt, a_log, dt_bias, skip, *states)
    return named(op, query, key, value, dt, beta, a_log, dt_bias, *states)


def kda(key_size: int, value_size: int, lower_bound: float, make: Inputs) -> Trial:
    """A trial of `gated_delta_rule` with a decay for each channel of the key."""
    trial = scan("gated_delta_rule", key_size, value_size, make)
    query, key, value, _, beta, a_log, _, *states = trial.args
    dt = make.rows(_STEP_ROWS, 2 * key_size).unflatten(1, (2, -1))
    args = query, key, value, dt, beta, a_log + 2, make.parameters(2, key_size) - 2, *states
    return replace(trial, args=args, kwargs={"lower_bound": lower_bound})
