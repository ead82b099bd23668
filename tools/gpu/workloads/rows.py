"""The ops that treat each row by itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from tools.gpu.bench import Bench
from tools.gpu.workloads.workload import FP8, Workload


def rowwise(op: str, into: ops.InputFormat | None, bench: Bench) -> Workload:
    x, weight = bench.random(bench.size(32768, 2), 4096), bench.random(4096)
    gate, up = x.chunk(2, dim=1)
    if op == "norm":
        options, written = {"weight": weight, "eps": 1e-5}, x.numel()
        fused, theirs = ops.norm_and_quantize, partial(F.rms_norm, x, [4096], weight)
    else:
        options, written = {"activation": "silu", "gated": True}, x.numel() // 2
        fused, theirs = ops.quantize, lambda: F.silu(gate) * up

    def expected() -> list[Tensor]:
        return [getattr(reference, op)(x, **options)]

    if into:  # FP8 keeps three bits after the first.
        run = partial(fused, x, into=into, **options)
        return Workload(run, expected, x.nbytes + written, tolerance=2**-4)
    return Workload(
        partial(getattr(ops, op), x, **options), expected, x.nbytes + 2 * written, 0, theirs
    )


def sampling(temperature: float, bench: Bench) -> Workload:
    logits = 3 * bench.random(*bench.size((256, 128256), (2, 500)), dtype=torch.float32)
    ones = torch.ones(len(logits), device=bench.device)
    none, seeds = bench.ints(0 * ones), ones.cumsum(0).long()
    arguments = logits, temperature * ones, 0 * ones, none, 0.9 * ones, seeds, none
    return Workload(
        lambda: ops.sample(*arguments)[:, None],
        lambda: [reference.sample(*(each[:16] for each in arguments))[:, None]],
        logits.nbytes,
        torch=lambda: (
            logits.softmax(-1).sort().values.cumsum(-1) if temperature else logits.argmax(-1)
        ),
        tolerance=0,
    )


def ngram_rows(bench: Bench) -> Workload:
    """16 rows for each token, from a sixteenth of Qwen4's table in FP8."""
    rows, tokens = bench.size((20_000_003, 4096), (50, 2))
    table = bench.random(rows, 160).to(FP8)
    ids = bench.ints(torch.randint(rows, (tokens, 16)))

    def gathered(op: Callable[..., None]) -> Tensor:
        out = torch.empty(tokens, 16, 160, dtype=torch.bfloat16, device=bench.device)
        op(out, table, ids, scale=0.5)
        return out

    run = partial(gathered, ops.gather_rows)
    return Workload(run, lambda: [gathered(reference.gather_rows)], 3 * tokens * 16 * 160)


def gated_streams(op: str, bench: Bench) -> Workload:
    """An op on Qwen4's four streams. Those that write them get a copy, which is timed too."""
    streams, other = bench.random(2, bench.size(4096, 2), 4, bench.size(2560, 64))
    weights, branch, gates = bench.random(2, *streams.shape[1:]).float(), other[:, 0], other[..., 0]

    def call(library: Any) -> Tensor:
        if op == "gated_sum":
            return library.gated_sum(streams, other)
        if op == "norm_streams":
            return library.norm_streams(streams.clone(), weights[0], branch, gates, eps=1e-6)
        return library.inject_value(streams.clone(), other, branch, *weights, eps=1e-6)

    passes = {"gated_sum": 2.25, "norm_streams": 5.25, "inject_value": 6.25}[op]
    return Workload(partial(call, ops), lambda: [call(reference)], passes * streams.nbytes)


def query_key_norm(bench: Bench) -> Workload:
    """The norms of MiniMax-M2's queries and keys, on a copy, which is timed too."""
    x, weight = bench.random(bench.size(4096, 2), 56 * 128), bench.random(56 * 128).float()

    def call(library: Any) -> Tensor:
        squares = library.mean_squares(x, 48 * 128)
        library.norm_by_squares(out := x.clone(), squares, weight, 48 * 128, eps=1e-6)
        return out

    return Workload(partial(call, ops), lambda: [call(reference)], 5 * x.nbytes)


def hyper_connection(tokens: int, bench: Bench) -> Workload:
    """A write and a read of GLM-5.3-Flash's streams. Its gates leave them as they are."""
    tokens, width = bench.size((tokens, 4096), (min(tokens, 17), 136))
    streams, branch = bench.random(tokens, 4, width), bench.random(tokens, width)
    gates = torch.eye(5, device=bench.device)[:, 1:].repeat(tokens, 1, 1)
    projection = bench.random(24, 4, width).float() / (4 * width) ** 0.5
    weights = projection, *bench.random(2, 24).float(), bench.random(width).float()
    arguments = streams, *weights, branch, gates
    options = {"eps": 1e-5, "gate_eps": 1e-6, "iterations": 20}
    return Workload(
        lambda: list(ops.read_streams(*arguments, **options)),
        lambda: list(reference.read_streams(*arguments, **options)),
        2 * (streams.nbytes + branch.nbytes) + projection.nbytes,
    )


def clamped_swiglu(bench: Bench) -> Workload:
    x = bench.random(bench.size(32768, 2), 4096)
    run = partial(ops.clamped_swiglu, x, 1.0)
    return Workload(run, lambda: [reference.clamped_swiglu(x, 1.0)], 1.5 * x.nbytes)


def sandwich_norm(bench: Bench) -> Workload:
    rows, weight = bench.random(2, bench.size(32768, 2), 4096), bench.random(4096)
    norm = ops.NormWeights(weight, None, 1e-5)

    def expected() -> list[Tensor]:
        branch = reference.norm(rows[1], weight, eps=1e-5)
        return [reference.norm(branch, weight, eps=1e-5, residual=rows[0].clone())]

    # It changes both its inputs, so their copy is timed with it.
    return Workload(lambda: ops.sandwich_norm(*rows.clone(), norm, norm), expected, 4 * rows.nbytes)


def gate_to_fp8(bench: Bench) -> Workload:
    x, gate = bench.random(2, bench.size(32768, 2), 1, 4096)
    return Workload(
        partial(ops.gate_rows, x, gate, into=ops.InputFormat(FP8)),
        lambda: [reference.apply_gate(x, gate).flatten(1)],
        2.5 * x.nbytes,
        tolerance=2**-4,
    )


def gated_norm(bench: Bench) -> Workload:
    x, gate = bench.random(2, bench.size(32768, 2), 32, 128)
    arguments = x, gate, bench.random(128).float()
    run = partial(ops.gated_norm, *arguments, eps=1e-6)
    return Workload(run, lambda: [reference.gated_norm(*arguments, eps=1e-6)], 3 * x.nbytes)
