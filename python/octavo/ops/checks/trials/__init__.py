"""Small random calls that between them reach every kernel of a device."""

from functools import partial

import torch

from octavo import ops
from octavo.ops.checks.trials import mixtures, paged, products, recurrent, rowwise, sampling
from octavo.ops.checks.trials.inputs import FP8, named
from octavo.ops.checks.trials.inputs import Inputs as Inputs
from octavo.ops.checks.trials.inputs import Prepare as Prepare
from octavo.ops.checks.trials.paged import AttentionShape as AttentionShape

TRIALS: dict[str, Prepare] = {
    "embed": lambda m: named("embed", m.floats(2, 40), m.floats(9, 40), m.tensor([8, 1])),
    "copy": lambda m: named("copy", m.floats(3, 40), m.floats(3, 40), accumulate=True),
    "norm": rowwise.layer_norm,
    "norm rms": rowwise.rms_norm,
    "activate": lambda m: named("activate", m.floats(3, 80), "gelu", gated=True),
    "clamped_swiglu": lambda m: named("clamped_swiglu", m.rows(3, 80), 1.0),
    "apply_gate": lambda m: named("apply_gate", m.rows(3), m.rows(3)),
    "gated_norm": partial(rowwise.gated_norm, 128, False),
    "gated_norm wide": partial(rowwise.gated_norm, 1024, True),
    **{
        f"linear {kind} x{tokens}": partial(products.linear, kind, tokens)
        for kind in ("dense", "int8", "fp8", "fp8-block", "w4", "w8", "w4-sparse")
        for tokens in (1, 130)
    },
    "linear Q4_K x1": partial(products.linear, "Q4_K", 1),
    "linear Q8_0 x17": partial(products.linear, "Q8_0", 17),
    "linear MXFP4 x17": partial(products.linear, "MXFP4", 17),
    "table Q6_K": partial(products.table, "Q6_K"),
    "rotate_and_cache": partial(paged.rotate_and_cache, AttentionShape()),
    "rotate_and_cache 512": partial(
        paged.rotate_and_cache, AttentionShape(head_size=512, value_norm=True)
    ),
    "rotate_rows": partial(paged.rotate_rows, None),
    "rotate_rows fp8": partial(paged.rotate_rows, FP8),
    "grouped_linear": products.grouped_linear,
    "attention decode": partial(paged.attention, AttentionShape(), 1, 45),
    "attention prefill": partial(paged.attention, AttentionShape(), 37, 45),
    "attention fp8": partial(paged.attention, AttentionShape(cache_dtype=FP8), 5, 45),
    "attention sinks": partial(paged.attention, AttentionShape(window=True, sinks=True), 37, 45),
    "attention 512 spans": partial(
        paged.attention, AttentionShape(head_size=512, spans=True), 37, 45
    ),
    "select_entries": partial(paged.select_entries, 32, 128, None),
    "attend_rows": partial(paged.attend_rows, (8, 576, 512), None, False),
    "attend_rows sparse": partial(paged.attend_rows, (8, 256, 256), FP8, True),
    "copy_pages": lambda m: named("copy_pages", m.cache(), m.cache(), m.tensor([[0, 3], [5, 1]])),
    "pool_groups": partial(paged.pool_groups, 512, 4, True),
    "pool_groups means": partial(paged.pool_groups, 128, 128, False),
    "causal_conv": partial(recurrent.causal_conv, 4, False),
    "causal_conv gated": partial(recurrent.causal_conv, 3, True),
    "causal_conv dilated": partial(recurrent.causal_conv, 4, False, dilation=3),
    "hash_ngrams": recurrent.hash_ngrams,
    "gather_rows": partial(products.gather_rows, None),
    "gather_rows fp8": partial(products.gather_rows, FP8),
    "gather_rows NVFP4": partial(products.gather_rows, torch.uint8),
    **{
        op: partial(rowwise.gated_streams, op)
        for op in ("add_to_streams", "norm_streams", "gated_sum", "inject_value")
    },
    "mean_squares": lambda m: named("mean_squares", m.rows(3, 72), 48),
    "norm_by_squares": rowwise.norm_by_squares,
    "gated_delta_rule": partial(recurrent.scan, "gated_delta_rule", 128, 40),
    "gated_delta_rule kda": partial(recurrent.kda, 128, 40, -5.0),
    "mamba2_scan": partial(recurrent.scan, "mamba2_scan", 128, 40),
    **{
        op: partial(rowwise.hyper_connection, op)
        for op in ("write_streams", "read_streams", "collapse_streams")
    },
    "topk_sigmoid": mixtures.topk_sigmoid,
    "topk_softmax": lambda m: named("topk_softmax", m.floats(5, 8), 2),
    "topk_softmax scaled": lambda m: named(
        "topk_softmax", m.floats(5, 8), 2, expert_scales=m.parameters(8)
    ),
    "topk_softplus": lambda m: named("topk_softplus", m.floats(5, 40), 3, m.parameters(40)),
    "topk_softplus table": mixtures.topk_by_table,
    "moe_align_block_size": lambda m: named("moe_align_block_size", m.tensor([[2, 0]] * 5), 4, 3),
    "fused_moe dense": partial(mixtures.fused_moe, "dense", 3, None),
    "fused_moe w4": partial(mixtures.fused_moe, "w4", 3, None),
    "fused_moe MXFP4": partial(mixtures.fused_moe, "MXFP4", 3, None),
    "fused_moe clamped": partial(mixtures.fused_moe, "dense", 3, None, biased=True, clamped=True),
    "sum_experts": mixtures.sum_experts,
    "lora": partial(products.lora, False),
    "lora_lookup": partial(products.lora, True),
    "penalize": sampling.penalize,
    "sample": sampling.sample,
    "logprobs": lambda m: named("logprobs", m.logits(), m.tensor([3, 999]), 5),
}
"""The trials for every device."""

CPU_TRIALS: dict[str, Prepare] = {
    f"linear {name} x{tokens}": partial(prepare, tokens)
    for name, prepare in (
        ("rounding", products.linear_rounding),
        ("rotated", products.linear_rotated),
    )
    for tokens in (1, 45)
}

GPU_TRIALS: dict[str, Prepare] = {
    "linear w4 x513": partial(products.linear, "w4", 513),
    "dense_matmul": partial(products.dense_matmul, 3, 128),
    "sandwich_norm": partial(rowwise.sandwich_norm, None),
    "gate_and_quantize": partial(rowwise.gate_and_quantize, 128, ops.InputFormat(torch.int8)),
    "quantize": partial(rowwise.quantize, "activate", ops.InputFormat(FP8)),
    "norm_and_quantize": partial(rowwise.quantize, "norm", ops.InputFormat(torch.int8)),
}
"""The trials of kernels that only a GPU has."""
