"""Kernel calls for tests and the speed table, at the sizes of Llama-3.1-8B and Qwen3-30B-A3B
unless they name another model."""

from collections.abc import Callable
from functools import partial

import torch

from octavo import ops
from tools.gpu.bench import Bench
from tools.gpu.workloads import mixtures, paged, products, recurrent, rows
from tools.gpu.workloads.workload import FP8, invariant
from tools.gpu.workloads.workload import Workload as Workload
from tools.gpu.workloads.workload import fault as fault

_STEPS = {"decode, 1": (1, 1), "decode, 128": (128, 1), "prefill, 4k": (1, 4096)}
_RECURRENCES = {
    "convolution": recurrent.convolution,
    "dilated convolution": partial(recurrent.convolution, dilation=3),
    "n-gram hashes": recurrent.ngram_hashes,
    "delta rule": partial(recurrent.scan, "gated_delta_rule"),
    "KDA": recurrent.kda,
    "Mamba-2": partial(recurrent.scan, "mamba2_scan"),
}

WORKLOADS: dict[str, dict[str, Callable[[Bench], Workload | None]]] = {
    "targets": {
        "prefill, 8k, cuDNN": partial(paged.long_chunk, 8192, 8192, goal=(550, "TFLOP/s")),
        "32 FP8 experts, 4096 tokens": partial(mixtures.fp8_experts, 4096, goal=(1100, "TFLOP/s")),
    },
    "attention": {
        "decode, 64 x 4k": partial(paged.attention, 64, 1, 4096, goal=(0.85, "ceiling")),
        "decode, 64 x 4k, FP8 cache": partial(paged.attention, 64, 1, 4096, stored=FP8),
        "decode, 1 x 32k": partial(paged.attention, 1, 1, 32768),
        "decode, 16 x 32k, 4 KV heads": partial(paged.attention, 16, 1, 32768, kv_heads=4),
        "32 tokens on 32k": partial(paged.attention, 1, 32, 32768),
        "prefill, 1k": partial(paged.attention, 1, 1024, 1024),
        "prefill, 8k": partial(paged.attention, 1, 8192, 8192, goal=(330, "TFLOP/s")),
        "8,000 tokens on 30k, cuDNN": partial(paged.long_chunk, 8000, 30000),
        "prefill, 32k": partial(paged.attention, 1, 32768, 32768),
        "prefill, 8k, images of 256": partial(paged.attention, 1, 8192, 8192, span=256),
        "gpt-oss decode, 64 x 4k": partial(
            paged.attention, 64, 1, 4096, heads=64, size=64, sinks=True
        ),
        "gpt-oss prefill, 8k": partial(
            paged.attention, 1, 8192, 8192, heads=64, size=64, sinks=True
        ),
        "heads of 512, decode, 64 x 4k": partial(
            paged.attention, 64, 1, 4096, kv_heads=4, size=512
        ),
        "heads of 512, prefill, 8k": partial(paged.attention, 1, 8192, 8192, kv_heads=4, size=512),
        "latent decode, 64 x 4k": partial(paged.latent_attention, 64, 1, 4096),
        "latent decode, 64 x 4k, 16 heads": partial(paged.latent_attention, 64, 1, 4096, heads=16),
        "latent prefill, 8k, 16 heads": partial(paged.latent_attention, 1, 8192, 8192, heads=16),
        "sparse decode, 64 x 32k": partial(paged.latent_attention, 64, 1, 32768, top_k=2048),
        "sparse prefill, 2k on 32k": partial(paged.latent_attention, 1, 2048, 32768, top_k=2048),
        "compressed decode, 64 x 32k": partial(paged.compressed_attention, 64, 1, 32768),
        "compressed prefill, 2k on 32k": partial(paged.compressed_attention, 1, 2048, 32768),
        **{f"pooling by {ratio}, 8k": partial(paged.pooling, ratio) for ratio in (4, 128)},
        "indexer, 1 x 128k": partial(paged.indexer, 1, 1, 131072),
        "indexer, 64 x 32k": partial(paged.indexer, 64, 1, 32768),
        "indexer, 2k on 128k": partial(paged.indexer, 1, 2048, 131072),
    },
    "products": {
        **{f"FP8, {m} tokens": partial(products.w8a8, FP8, m) for m in (32, 256, 4096)},
        **{
            f"FP8 blocks, {m} tokens": partial(products.w8a8, FP8, m, blocks=True)
            for m in (32, 4096)
        },
        **{f"int8, {m} tokens": partial(products.w8a8, torch.int8, m) for m in (32, 4096)},
        **{
            f"4-bit weights, {m} tokens": partial(products.weight_only, 4, m)
            for m in (1, 16, 64, 1024)
        },
        "4-bit 2:4 weights, 16 tokens": partial(products.weight_only, 4, 16, sparse=True),
        **{f"per-head matrices, {m} tokens": partial(products.absorption, m) for m in (16, 4096)},
        "8-bit weights, 16 tokens": partial(products.weight_only, 8, 16),
    },
    "blocks": {
        **{f"Q4_K, {m} tokens": partial(products.blocks, "Q4_K", m) for m in (1, 16, 64, 1024)},
        **{
            f"{name}, 1 token": partial(products.blocks, name, 1)
            for name in ("Q6_K", "Q8_0", "NVFP4", "IQ2_XS")
        },
        **{
            f"gpt-oss's MXFP4 experts, {m} tokens": partial(
                mixtures.experts, m, bits=mixtures.MXFP4_BITS, gpt_oss=True
            )
            for m in (16, 4096)
        },
    },
    "experts": {
        **{f"128 experts, {m} tokens": partial(mixtures.experts, m) for m in (1, 16, 512, 4096)},
        "32 FP8 experts, 16 tokens": partial(mixtures.fp8_experts, 16, goal=(0.8, "ceiling")),
        "the sum of 8 ranks' experts, 512 tokens": partial(mixtures.expert_sum, 512),
        "routing by softplus, 8k": mixtures.softplus_routing,
        "128 4-bit experts, 16 tokens": partial(mixtures.experts, 16, bits=4),
        "gpt-oss's 32 experts, 16 tokens": partial(mixtures.experts, 16, gpt_oss=True),
    },
    "rowwise": {
        "RMSNorm": partial(rows.rowwise, "norm", None),
        "RMSNorm to FP8": partial(rows.rowwise, "norm", ops.InputFormat(FP8)),
        "gated SiLU": partial(rows.rowwise, "activate", None),
        "gated SiLU to FP8": partial(rows.rowwise, "activate", ops.InputFormat(FP8)),
        "clamped SwiGLU": rows.clamped_swiglu,
        "gated RMSNorm": rows.gated_norm,
        "two norms around an add": rows.sandwich_norm,
        "output gate to FP8": rows.gate_to_fp8,
        **{
            f"hyper-connection, {m} tokens": partial(rows.hyper_connection, m)
            for m in (1, 128, 8192)
        },
        "RMSNorm over all heads": rows.query_key_norm,
        "gated streams, write and norm": partial(rows.gated_streams, "norm_streams"),
        "gated streams, sum": partial(rows.gated_streams, "gated_sum"),
        "gated streams, injection": partial(rows.gated_streams, "inject_value"),
        "rows of n-grams": rows.ngram_rows,
        "latent norm and rotary": paged.rotate_rows,
        "greedy sampling": partial(rows.sampling, 0),
        "top-p sampling": partial(rows.sampling, 1),
    },
    "recurrent": {
        f"{op}, {step}": partial(prepare, *sizes)
        for op, prepare in _RECURRENCES.items()
        for step, sizes in _STEPS.items()
    },
    "adapters": {f"8 adapters, {m} tokens": partial(products.adapters, m) for m in (1, 64, 4096)},
    "invariance": {
        f"invariant {name}": partial(invariant, prepare)
        for name, prepare in {
            "decode, 64 x 4k": partial(paged.attention, 64, 1, 4096),
            "decode, 1 x 32k": partial(paged.attention, 1, 1, 32768),
            "prefill, 8k": partial(paged.attention, 1, 8192, 8192),
            **{f"bfloat16, {m} tokens": partial(products.dense, m) for m in (1, 64, 4096)},
            "4-bit weights, 1024 tokens": partial(products.weight_only, 4, 1024),
        }.items()
    },
}
"""By group and name. Each gives None if the GPU has no such kernel."""
