from dataclasses import replace
from functools import partial

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops import weights
from tests.ops.harness import (
    BFLOAT_LEVELS,
    FLOATS,
    assert_close,
    compare,
    ints,
    moved,
    strided,
    threads,
)


def dense(dtype):
    return lambda n, k: (torch.randn(n, k) / k**0.5).to(dtype)


def random_experts(count, width, inner, make):
    return [(make(2 * inner, width), make(width, inner)) for _ in range(count)]


def pack(experts, device="cpu", gated=True, biases=None):
    return ops.pack_experts(
        len(experts),
        lambda e: experts[e][0].to(device),
        lambda e: experts[e][1].to(device),
        gated=gated,
        biases=biases,
    )


def lopsided_routing(tokens, count, top_k):
    """Most tokens choose the last expert, and few the first."""
    return reference.topk_softmax(torch.randn(tokens, count) + torch.linspace(-2, 2, count), top_k)


def run(backend, x, experts, *args, tile=None, gated=True, **kwargs):
    """Our result, and the reference's."""
    (ours, *arguments), keywords = moved(((x, *args), kwargs), backend.device)
    packed = pack(experts, backend.device, gated)
    actual = backend.call(ops.fused_moe, ours, packed, *arguments, tile=tile, **keywords)
    return actual, reference.fused_moe(x, experts, *args, gated=gated, **kwargs)


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (8, 2), (60, 60), (1024, 5)])
def test_topk_softmax(backend, dtype, experts, top_k):
    for tokens, renormalize in (0, True), (1, False), (5, True):
        logits = strided(tokens, experts, dtype=dtype, pad=3)
        compare(backend, "topk_softmax", logits, top_k, renormalize=renormalize)
    compare(backend, "topk_softmax", logits, top_k, expert_scales=torch.randn(experts))


def test_ties_go_to_the_lower_expert(backend):
    logits = torch.tensor([[-0.0, 0, 0, 0], [1, 500, 1, 1], [-torch.inf, 3, -torch.inf, 3]])
    ids = compare(backend, "topk_softmax", logits, 3).ids
    assert ids.tolist() == [[0, 1, 2], [1, 0, 2], [1, 3, 0]]


@pytest.mark.parametrize(
    ("experts", "top_k", "groups", "top_groups"),
    [(1, 1, 1, 1), (128, 6, 1, 1), (12, 6, 4, 2), (4, 2, 4, 4), (256, 8, 8, 4), (1024, 5, 32, 31)],
)
def test_topk_sigmoid(backend, dtype, experts, top_k, groups, top_groups):
    grouping = {"groups": groups, "top_groups": top_groups}
    for tokens, bias in (0, None), (1, None), (5, torch.randn(experts) - 1):
        logits = strided(tokens, experts, dtype=dtype, pad=3)
        options = {"renormalize": tokens > 1, "scale": 2.5}
        compare(backend, "topk_sigmoid", logits, top_k, bias, **grouping, **options)


def test_sigmoid_routing_is_that_of_transformers():
    from transformers.models.nemotron_h import modeling_nemotron_h as theirs

    config = theirs.NemotronHConfig(
        hidden_size=16,
        n_routed_experts=24,
        num_experts_per_tok=4,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
    )
    router = theirs.NemotronHTopkRouter(config).requires_grad_(False)
    router.weight.normal_(std=0.3)
    bias = router.e_score_correction_bias.normal_(std=0.3)
    logits, *expected = router(torch.randn(50, 16))
    actual = ops.topk_sigmoid(logits, 4, bias, groups=4, top_groups=2, scale=2.5)
    assert_close(*(torch.zeros(50, 24).scatter(1, i.long(), w) for w, i in (actual, expected)))


@pytest.mark.parametrize(("experts", "top_k"), [(5, 5), (256, 6)])
def test_topk_softplus(backend, dtype, experts, top_k):
    logits = strided(5, experts, dtype=dtype, pad=3)
    logits[1], logits[2] = logits[1] * 8 + 12, logits[2] - 30
    for bias in None, torch.randn(experts):
        compare(backend, "topk_softplus", logits, top_k, bias, scale=1.5)
    logits[3, 0] = torch.nan
    lookup = {"table": torch.randint(experts, (9, top_k)).int(), "token_ids": ints([8, 0, 3, 3, 1])}
    finite = [0, 1, 2, 4]
    weights, _ = backend.call(ops.topk_softplus, *moved((logits, top_k), backend.device))
    assert weights[3].isnan().all() and weights[finite].isfinite().all()
    compare(backend, "topk_softplus", logits.nan_to_num(), top_k, **lookup)


@pytest.mark.parametrize(("token", "expert"), [(1, 0), (-1, 0), (0, 4), (0, -1)])
def test_a_table_of_experts_is_checked(cpu, token, expert):
    with pytest.raises(ValueError, match="outside the table, or its expert does not exist"):
        ops.topk_softplus(torch.ones(1, 4), 1, table=ints([[expert]]), token_ids=ints([token]))


def test_ties_go_to_the_lower_group_and_vanishing_weights_stay_finite(backend):
    logits = torch.tensor([[0.0] * 6, [0, 0, 0, 0, 1, 0], [-200] * 6])
    ids = compare(backend, "topk_sigmoid", logits, 3, groups=3, top_groups=2).ids
    assert ids.tolist() == [[0, 1, 2], [4, 0, 1], [0, 1, 2]]


@pytest.mark.parametrize(
    "route", [ops.topk_softmax, ops.topk_sigmoid, partial(ops.topk_sigmoid, groups=3, top_groups=2)]
)
def test_a_nan_gives_valid_ids_and_spoils_only_its_own_token(backend, route):
    logits = torch.randn(4, 9)
    logits[0], logits[1, 0], logits[2, 8] = torch.nan, torch.nan, -torch.nan
    routing = backend.call(route, logits.to(backend.device), 4)
    assert all(len(set(row) & set(range(9))) == 4 for row in routing.ids.tolist())
    assert routing.weights.isnan().tolist() == [[True] * 4] * 3 + [[False] * 4]


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "block_size"),
    [(0, 2, 3, 16), (1, 8, 32, 8), (37, 3, 5, 1), (37, 3, 5, 7), (700, 2, 4, 64), (9, 1, 70, 128)],
)
def test_align_block_size(backend, tokens, top_k, experts, block_size):
    ids = lopsided_routing(tokens, experts, top_k).ids
    compare(backend, "moe_align_block_size", ids, block_size, experts)


def test_blocks_of_a_worked_example(backend):
    ids = ints([[2, 0], [2, 3], [0, 2]])
    pairs, experts, length = compare(backend, "moe_align_block_size", ids, 2, 4)
    assert pairs.tolist() == [1, 4, 0, 2, 5, 6, 3, 6, 6, 6]
    assert (experts.tolist(), length.item()) == ([0, 2, 2, 3, -1], 8)


@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize(("width", "inner"), [(1, 1), (37, 19), (160, 72)])
def test_fused_moe(cpu, stored, width, inner):
    experts = random_experts(5, width, inner, dense(stored))
    for tokens in 0, 1, 7, 300:
        x = strided(tokens, width, pad=3)
        assert_close(*run(cpu, x, experts, *lopsided_routing(tokens, 5, 2)))


def test_experts_that_may_round_their_inputs(cpu):
    experts = random_experts(4, 100, 70, dense(torch.bfloat16))
    x, routing = torch.randn(40, 100), lopsided_routing(40, 4, 2)
    actual = ops.fused_moe(x, pack(experts).rounding_inputs(), *routing)
    exact = reference.fused_moe(x, experts, *routing)
    # Each of three roundings to 8 bits is off by about 2^-9 of its value.
    error = (actual - exact).norm() / exact.norm()
    assert 2**-11 < error < 2**-7 if cpu.level in BFLOAT_LEVELS else error < 1e-5


def test_a_shared_expert_a_repeated_id_and_another_activation(backend):
    dtype = torch.bfloat16 if ops.is_gpu(torch.device(backend.device)) else torch.float32
    experts = random_experts(3, 40, 24, dense(dtype))
    x, shared, gate = (strided(2, width, dtype=dtype) for width in (40, 40, 1))
    routing = torch.rand(2, 2), ints([[1, 1], [2, 0]])
    assert_close(*run(backend, x, experts, *routing, "gelu", shared=shared, shared_gate=gate))


@pytest.mark.parametrize(("width", "inner"), [(37, 19), (160, 72)])
def test_ungated_experts_and_a_shared_one_without_a_gate(backend, dtype, activations, width, inner):
    make = dense(dtype)
    experts = [(make(inner, width), make(width, inner)) for _ in range(3)]
    for tokens in 1, 40:
        x, shared = (strided(tokens, width, dtype=activations) for _ in range(2))
        routing = lopsided_routing(tokens, 3, 2)
        assert_close(*run(backend, x, experts, *routing, "relu2", shared=shared, gated=False))


@pytest.mark.parametrize("make", [weights.int8, weights.grouped])
def test_quantised_ungated_experts(backend, make):
    dtype = torch.bfloat16 if ops.is_gpu(torch.device(backend.device)) else torch.float32
    experts = [(make(96, 128), make(128, 96)) for _ in range(3)]
    x = torch.randn(6, 128).to(dtype)
    actual, exact = run(backend, x, experts, *lopsided_routing(6, 3, 2), "relu2", gated=False)
    assert (actual.cpu() - exact).norm() < 0.02 * exact.norm()  # A CPU rounds inputs to integers.


@pytest.mark.parametrize("kind", weights.CPU_KINDS)
def test_quantised_experts_are_quantised_linear_layers(cpu, kind):
    experts = random_experts(4, 200, 136, weights.CPU_KINDS[kind])
    x, (scales, ids) = torch.randn(9, 200), lopsided_routing(9, 4, 2)
    actual, exact = run(cpu, x, experts, scales, ids)
    hidden = [ops.linear(x, ops.pack_linear(up, gated=True), "silu") for up, _ in experts]
    outputs = [ops.linear(h, ops.pack_linear(d)) for h, (_, d) in zip(hidden, experts, strict=True)]
    chosen = torch.stack(outputs)[ids, torch.arange(9)[:, None]]
    assert_close(actual, (scales[..., None] * chosen).sum(1))
    assert (actual - exact).norm() < 0.02 * exact.norm()  # Inputs are rounded to integers.


@pytest.mark.parametrize("width", [96, 72])
def test_only_some_experts_have_act_order(backend, width):
    dtype = torch.bfloat16 if ops.is_gpu(torch.device(backend.device)) else torch.float32
    experts = random_experts(3, width, width, weights.grouped)
    index = torch.randperm(width) // experts[1][0].group_size
    experts[1] = tuple(replace(weight, group_index=index) for weight in experts[1])
    x = torch.randn(6, width).to(dtype)
    actual, exact = run(backend, x, experts, *lopsided_routing(6, 3, 2))
    assert (actual.cpu() - exact).norm() < 0.02 * exact.norm()  # A CPU rounds inputs to integers.


@pytest.mark.parametrize("make", [dense(torch.bfloat16), weights.int8, weights.grouped])
def test_a_token_has_the_same_bits_in_any_batch_and_on_any_number_of_threads(cpu, make):
    packed = pack(random_experts(6, 112, 80, make)).rounding_inputs()
    x, (scales, ids) = torch.randn(300, 112), lopsided_routing(300, 6, 4)
    whole = ops.fused_moe(x, packed, scales, ids)
    for tokens, count in (1, 1), (1, 3), (2, 9), (13, 2), (40, 19), (100, 5), (290, 3):
        rows = slice(7, 7 + tokens)
        with threads(count):
            assert torch.equal(ops.fused_moe(x[rows], packed, scales[rows], ids[rows]), whole[rows])


def test_bad_arguments_are_named():
    experts = random_experts(2, 32, 32, dense(torch.float32))
    x, one = torch.ones(1, 32), torch.ones(1, 1)
    with pytest.raises(ValueError, match="top_k must be at most the number of experts"):
        ops.topk_softmax(x, 33)
    for groups, top_groups, message in (
        (5, 1, "divide the number of experts"),
        (4, 5, "top_groups must be from 1 to groups"),
        (32, 8, "two experts or more"),
        (16, 1, "the number of experts in top_groups"),
    ):
        with pytest.raises(ValueError, match=message):
            ops.topk_sigmoid(x, 3, groups=groups, top_groups=top_groups)
    with pytest.raises(ValueError, match="block_size must be from 1 to 1024"):
        ops.moe_align_block_size(ints([[0]]), 0, 2)
    for bad in -1, 2:
        with pytest.raises(ValueError, match="an id is not that of an expert"):
            ops.fused_moe(x, pack(experts), one, ints([[bad]]))
    with pytest.raises(ValueError, match="shared must be a tensor"):
        ops.fused_moe(x, pack(experts), one, ints([[0]]), shared_gate=one)
    with pytest.raises(ValueError, match="experts 0 and 2 differ"):
        pack(experts + random_experts(1, 32, 32, weights.int8))
    with pytest.raises(ValueError, match=r"down must have shape \[32, 32\]"):
        pack([(torch.ones(64, 32), torch.ones(32, 16))])


@pytest.mark.parametrize("activation", ["gelu", ops.ClampedSwiGLU(1.25, 1.702, 1.0)], ids=str)
@pytest.mark.parametrize("tokens", [1, 170])
def test_experts_with_biases_and_a_clamp(backend, dtype, activation, tokens):
    experts, biases = random_experts(3, 72, 40, dense(dtype)), torch.randn(3, 152).split(80, 1)
    on_gpu = ops.is_gpu(torch.device(backend.device))
    x = torch.randn(tokens, 72).to(dtype if on_gpu else torch.float32)
    routing = lopsided_routing(tokens, 3, 2)
    packed = pack(experts, backend.device, biases=biases)
    rows, *chosen = moved((x, *routing), backend.device)
    actual = backend.call(ops.fused_moe, rows, packed, *chosen, activation)
    assert_close(actual, reference.fused_moe(x, experts, *routing, activation, biases=biases))


def test_biases_and_clamps_that_cannot_be_right_are_refused():
    experts = random_experts(2, 16, 8, dense(torch.float32))
    with pytest.raises(ValueError, match=r"biases must have the shapes \[\[2, 16\], \[2, 16\]\]"):
        pack(experts, biases=(torch.zeros(2, 8), torch.zeros(2, 16)))
    with pytest.raises(ValueError, match="limit must be positive"):
        ops.fused_moe(
            torch.ones(1, 16), pack(experts), *lopsided_routing(1, 2, 1), ops.ClampedSwiGLU(0)
        )
