"""The GPU kernels, each with its trials and with what can take its place."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from octavo import ops
from octavo.ops import prefill, reference
from octavo.ops.checks import hopper
from octavo.ops.checks.hopper import HOPPER_TRIALS
from octavo.ops.checks.trials import (
    TRIALS,
    AttentionShape,
    Prepare,
    mixtures,
    paged,
    products,
    recurrent,
    rowwise,
)
from octavo.ops.gemm.split import SplitLinear
from octavo.ops.gemm.weight_only import MOST_TOKENS
from octavo.ops.moe.experts import PackedExperts
from octavo.ops.moe.grouped import takes_plain
from octavo.ops.moe.tiles import TILES
from octavo.ops.runtime import fallbacks

_WEIGHT_KINDS = {"uint4": "w4", "uint8": "w8", "e4m3": "wfp8", "plain": "dense"}
_WEIGHT_KINDS |= {"sparse_uint4": "w4-sparse", "sparse_uint8": "w8-sparse"}
_WEIGHT_KINDS |= {name: name for name in ops.BLOCK_TYPES}


class Fallback(NamedTuple):
    """A way to do without a kernel."""

    name: str
    take: Callable[[], None]
    repacks: bool = False
    """Whether weights that are already loaded would still use the kernel."""


class Kernel(NamedTuple):
    """A kernel in one configuration, with its fallbacks in order of speed."""

    name: str
    trials: Sequence[Prepare]
    fallbacks: list[Fallback]


def plain(op: str) -> Kernel:
    """The kernel of an op that has only one."""
    own = [prepare for name, prepare in TRIALS.items() if name.split()[0] == op]
    return Kernel(op, own, [_torch(op)])


def sandwich_norm(into: ops.InputFormat | None = None) -> Kernel:
    both: list[Prepare] = [partial(rowwise.sandwich_norm, into), rowwise.add_normed]
    name = f"sandwich_norm ({into})" if into else "sandwich_norm"
    return Kernel(name, both, [_apart("sandwich_norm")])


def cache_writes(shape: AttentionShape) -> Kernel:
    name = f"rotate_and_cache ({_describe(shape)})"
    return Kernel(name, [partial(paged.rotate_and_cache, shape)], [_torch("rotate_and_cache")])


def attention(shape: AttentionShape) -> Kernel:
    """Attention, tried on a decode and a chunk that both split their keys, and a whole prompt."""
    steps = [partial(paged.attention, shape, *each) for each in ((1, 1200), (19, 600), (70, 70))]
    name = f"attention ({_describe(shape)})"
    return Kernel(name, steps, [_portable("attention"), _torch("attention")])


def select_entries(heads: int, width: int, cache_dtype: torch.dtype | None) -> Kernel:
    trial = partial(paged.select_entries, heads, width, cache_dtype)
    name = f"select_entries ({heads} x {width}, cache_dtype={cache_dtype})".replace("torch.", "")
    return Kernel(name, [trial], [_portable("select_entries"), _torch("select_entries")])


def attend_rows(group: int, width: int, value_size: int, cache_dtype: torch.dtype | None) -> Kernel:
    """Attention over rows, dense and sparse. Heads beyond two tiles' would show nothing new."""
    shape = min(group, 40), width, value_size
    both = [partial(paged.attend_rows, shape, cache_dtype, sparse) for sparse in (False, True)]
    name = f"attend_rows ({group} x {width} to {value_size}, cache_dtype={cache_dtype})"
    return Kernel(
        name.replace("torch.", ""), both, [_portable("attend_rows"), _torch("attend_rows")]
    )


def long_chunks(shape: AttentionShape) -> Kernel:
    """cuDNN's attention, with the kernels that feed it and that merge its results."""
    own = Fallback("Octavo's attention", partial(fallbacks.withdraw, prefill.KERNEL))
    trial = partial(hopper.long_chunk, shape)
    return Kernel(f"{prefill.KERNEL} ({_describe(shape)})", [trial], [own])


def linear(packed: ops.PackedLinear) -> Iterable[Kernel]:
    """The kernels behind a packed linear layer."""
    if isinstance(packed, SplitLinear):
        return [kernel for part in packed.parts for kernel in linear(part)]
    kernel = packed.gpu_kernel
    return _LINEAR_KERNELS[kernel.name](kernel.variant) if kernel else ()


def _weight_only(codes: str) -> Iterator[Kernel]:
    product = partial(partial, products.linear, _WEIGHT_KINDS[codes])
    unpacking = Fallback("unpacking for BLAS", partial(fallbacks.withdraw, "mixed_matmul"))
    each_tile = [product(tokens) for tokens in (1, 17, 33)]
    yield Kernel(f"mixed_matmul ({codes})", each_tile, [_portable("mixed_matmul"), unpacking])
    packed = Fallback("mixed_matmul", partial(fallbacks.withdraw, "unpack"))
    yield Kernel(f"unpack ({codes})", [product(MOST_TOKENS + 1)], [packed])
    if codes in ops.BLOCK_TYPES:
        yield Kernel(f"unpack ({codes} table)", [partial(products.table, codes)], [])


def _dense(_: str) -> Iterator[Kernel]:
    each_tile = [partial(products.dense_matmul, *each) for each in products.DENSE_SHAPES]
    yield Kernel("dense_matmul", each_tile, [_portable("dense_matmul")])
    own = Fallback("dense_matmul", partial(fallbacks.withdraw, "cutlass_matmul"))
    yield Kernel("cutlass_matmul", [hopper.same_bits, HOPPER_TRIALS["cutlass_matmul"]], [own])


def _w8a8(kind: str) -> Iterator[Kernel]:
    dtype = torch.int8 if kind == "int8" else torch.float8_e4m3fn
    into = ops.InputFormat(dtype, by_block=kind == "fp8-block")
    wide = Fallback("16-bit inputs", partial(fallbacks.withdraw, "scaled_matmul"), repacks=True)
    for fused in "activate", "norm":
        trial = partial(rowwise.quantize, fused, into)
        yield Kernel(f"{fused}_and_quantize ({kind})", [trial], [wide])
    gates = [partial(rowwise.gate_and_quantize, size, into) for size in (0, 128, 512)]
    yield Kernel(f"gate_and_quantize ({kind})", gates, [_apart("gate_and_quantize")])
    yield sandwich_norm(into)
    each_tile = [partial(products.linear, kind, tokens) for tokens in (1, 130)]
    yield Kernel(f"scaled_matmul ({kind})", each_tile, [wide])
    whole = Fallback("scaled_matmul", partial(fallbacks.withdraw, "split_matmul"))
    split = [partial(hopper.split_matmul, kind, tokens) for tokens in (1, 33)]
    yield Kernel(f"split_matmul ({kind})", split, [whole])


_LINEAR_KERNELS = {"dense_matmul": _dense, "mixed_matmul": _weight_only, "scaled_matmul": _w8a8}


def grouped_linear() -> Kernel:
    """The kernel that takes the BLAS library's place where batch invariance is required."""
    return Kernel("grouped_linear", [TRIALS["grouped_linear"]], [_portable("grouped_linear")])


def scan(op: str, key_size: int, value_size: int) -> Kernel:
    """The kernel of `gated_delta_rule` or `mamba2_scan`, for states of this shape."""
    trial = partial(recurrent.scan, op, key_size, value_size)
    return Kernel(f"{op} ({key_size} x {value_size})", [trial], [_torch(op)])


def kda(key_size: int, value_size: int, lower_bound: float) -> Kernel:
    """The kernel of `gated_delta_rule` with a decay for each channel."""
    name = f"gated_delta_rule (KDA, {key_size} x {value_size}, lower_bound={lower_bound})"
    trial = partial(recurrent.kda, key_size, value_size, lower_bound)
    return Kernel(name, [trial], [_torch("gated_delta_rule")])


def experts(packed: PackedExperts, clamped: bool) -> Iterator[Kernel]:
    yield from map(plain, ("topk_softmax", "topk_sigmoid", "topk_softplus", "moe_align_block_size"))
    biased = packed.up_bias is not None
    traits: dict[str, Any] = {"gated": packed.gated, "biased": biased, "clamped": clamped}
    told = ["ungated"] * (not packed.gated) + ["biased"] * biased + ["clamped"] * clamped
    kinds = ["dense"] if takes_plain(packed) else []
    if packed.codes == "fp8":
        kinds = ["fp8", "fp8-block"]
    else:
        for codes in packed.all_codes:
            trial = partial(mixtures.fused_moe, _WEIGHT_KINDS[codes], 13, **traits)
            name = f"expert_matmul ({', '.join([codes, *told])})"
            each_tile = [partial(trial, tile) for tile in TILES]
            yield Kernel(name, each_tile, [_portable("expert_matmul")])
    if kinds:  # With 200 tokens, an expert has more than one tile.
        withdraw = partial(fallbacks.withdraw, "grouped_experts")
        own = Fallback("expert_matmul", withdraw, repacks=packed.codes == "fp8")
        each = [partial(hopper.grouped_experts, k, n, **traits) for k in kinds for n in (1, 200)]
        yield Kernel(f"grouped_experts ({', '.join([packed.codes, *told])})", each, [own])


def adapters() -> Kernel:
    both = [TRIALS["lora"], TRIALS["lora_lookup"]]
    return Kernel("lora", both, [_portable("lora_shrink", "lora_expand")])


def _portable(*kernels: str) -> Fallback:
    return Fallback("the portable kernel", partial(fallbacks.use_portable, *kernels))


def _apart(kernel: str) -> Fallback:
    return Fallback("its two halves", partial(fallbacks.withdraw, kernel))


def _torch(op: str) -> Fallback:
    return Fallback("plain torch", partial(fallbacks.substitute, op, getattr(reference, op)))


def _describe(shape: AttentionShape) -> str:
    defaults = AttentionShape._field_defaults | {"group": None, "head_size": None}
    told = (f"{name}={value}" for name, value in shape._asdict().items() if value != defaults[name])
    return ", ".join(told).replace("torch.", "")
