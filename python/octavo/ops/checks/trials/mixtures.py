"""The trials of routing, and of a mixture of experts."""

from typing import Any

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import Trial
from octavo.ops.checks.trials.inputs import WIDTH, Inputs, named
from octavo.ops.moe.tiles import Tiling


def topk_sigmoid(make: Inputs) -> Trial:
    options = {"groups": 4, "top_groups": 2, "scale": 2.5}
    return named("topk_sigmoid", make.floats(5, 40), 3, make.parameters(40), **options)


def topk_by_table(make: Inputs) -> Trial:
    lookup = {"table": make.tensor([[7, 0], [3, 39]]), "token_ids": make.tensor([1, 0, 1])}
    return named("topk_softplus", make.floats(3, 40), 2, scale=1.5, **lookup)


def fused_moe(
    kind: str,
    tokens: int,
    tile: Tiling | None,
    make: Inputs,
    gated: bool = True,
    biased: bool = False,
    clamped: bool = False,
) -> Trial:
    rows = 2 * WIDTH if gated else WIDTH
    experts = [(make.weight(kind, rows), make.weight(kind, WIDTH)) for _ in range(3)]
    biases = (make.normal(3, rows), make.normal(3, WIDTH)) if biased else None
    activation: Any = ops.ClampedSwiGLU(1.5, 1.7, 1.0) if clamped else "silu"
    packed = ops.pack_experts(
        3,
        lambda e: experts[e][0].to(make.device),
        lambda e: experts[e][1].to(make.device),
        gated=gated,
        biases=biases,
    )
    routing = (each.to(make.device) for each in reference.topk_softmax(make.normal(tokens, 3), 2))
    return Trial(
        lambda x, weights, ids: ops.fused_moe(x, packed, weights, ids, activation, tile=tile),
        lambda x, weights, ids: reference.fused_moe(
            x, experts, weights, ids, activation, gated=gated, biases=biases
        ),
        (make.rows(tokens), *routing),
        tolerance=make.rounding(kind),
    )


def sum_experts(make: Inputs) -> Trial:
    products, ids = make.rows(2, 3 * 72).unflatten(1, (3, 72)), make.tensor([[2, -1, 0], [4, 1, 3]])
    shared = {"shared": make.rows(2, 72), "shared_gate": make.rows(2, 1)}
    return named("sum_experts", products, make.parameters(2, 3), ids, 4, **shared)
