"""The ops that keep a state for each sequence."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import tensors_of
from tools.gpu.bench import Bench
from tools.gpu.workloads.workload import Workload


def _recurrent(
    op: str,
    sequences: int,
    length: int,
    bench: Bench,
    inputs: Callable[[int], list[Tensor | None]],
    shape: tuple[int, ...],
    **options: Any,
) -> Workload:
    """A step of an op whose `inputs(tokens)` come before its states.

    It writes other slots than it reads, so that every replay gives the same result.
    """
    sequences, length = bench.size((sequences, length), (min(sequences, 2), min(length, 20)))
    states = bench.random(2 * sequences, *shape, dtype=torch.float32)
    targets = torch.full((sequences, length), -1)
    targets[:, -1] = torch.arange(sequences, 2 * sequences)
    slots = torch.arange(sequences + 1) * length, torch.arange(sequences), targets.flatten()
    given = inputs(sequences * length)
    arguments = *given, states, *map(bench.ints, slots)
    run = partial(getattr(ops, op), *arguments, **options)
    return Workload(
        run,
        lambda: [getattr(reference, op)(*arguments, **options)],
        states.nbytes + run().nbytes + sum(x.nbytes for x in tensors_of(given)),
    )


def convolution(sequences: int, length: int, bench: Bench, dilation: int = 1) -> Workload:
    """The convolution of a Qwen3.5-9B layer."""
    channels = bench.size(8192, 64)

    def inputs(tokens: int) -> list[Tensor | None]:
        return [bench.random(tokens, channels), bench.random(4, channels).float(), None]

    options = {"activation": "silu", "max_queries": length, "dilation": dilation}
    shape = 3 * dilation, channels
    return _recurrent("causal_conv", sequences, length, bench, inputs, shape, **options)


def ngram_hashes(sequences: int, length: int, bench: Bench) -> Workload:
    """Qwen4's 16 hashes of each token's last three ids."""

    def inputs(tokens: int) -> list[Tensor | None]:
        multipliers = torch.tensor([3**27, 5**19, 7**15], device=bench.device)
        heads = bench.ints([[20_000_003] * 16, [head * 20_000_003 for head in range(16)]])
        return [bench.ints(torch.randint(248_320, (tokens,))), multipliers, *heads]

    return _recurrent("hash_ngrams", sequences, length, bench, inputs, (2,), boundary=248_044)


def scan(op: str, sequences: int, length: int, bench: Bench) -> Workload:
    """The delta rule of a Qwen3.5-9B layer, or the scan of a Nemotron 3 Nano layer."""
    delta = op == "gated_delta_rule"
    key_heads, heads, size = bench.size((16, 32, 128) if delta else (8, 64, 64), (1, 2, 32))

    def inputs(tokens: int) -> list[Tensor | None]:
        query, key = bench.random(2, tokens, key_heads, 128)
        value, (dt, beta) = bench.random(tokens, heads, size), bench.random(2, tokens, heads)
        a_log, dt_bias, skip = bench.random(3, heads).float()
        if delta:
            return [query, key, value, dt, beta, a_log - 3, dt_bias]
        return [value, key, query, dt, a_log - 3, dt_bias, skip]

    return _recurrent(op, sequences, length, bench, inputs, (heads, 128, size))


def kda(sequences: int, length: int, bench: Bench) -> Workload:
    """The delta rule of a GLM-5.3-Flash layer."""
    heads, size = bench.size((64, 128), (2, 32))

    def inputs(tokens: int) -> list[Tensor | None]:
        decay = bench.random(heads).float() / 4, bench.random(heads, size).float() - 3
        return [*bench.random(4, tokens, heads, size), bench.random(tokens, heads), *decay]

    shape = heads, size, size
    return _recurrent("gated_delta_rule", sequences, length, bench, inputs, shape, lower_bound=-5.0)
