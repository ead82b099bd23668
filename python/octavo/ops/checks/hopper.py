"""The trials of Hopper's library kernels, and of Octavo's own around them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import prefill, reference
from octavo.ops.checks.compare import TOLERANCE, Trial
from octavo.ops.checks.trials import AttentionShape, Inputs, Prepare, mixtures, paged, products
from octavo.ops.gemm.dense import MOST_OWN_TOKENS
from octavo.ops.gemm.hopper import cutlass_matmul, has_hopper_kernel
from octavo.ops.moe.tiles import CUTLASS, Tiling
from octavo.ops.runtime.native import _C


def split_matmul(kind: str, tokens: int, make: Inputs) -> Trial:
    parts = 3 if has_hopper_kernel("split_matmul", make.device) else 0
    return products.linear(kind, tokens, make, parts)


def grouped_experts(kind: str, tokens: int, make: Inputs, **traits: bool) -> Trial:
    tile: Tiling | None = CUTLASS if has_hopper_kernel("grouped_experts", make.device) else None
    return mixtures.fused_moe(kind, tokens, tile, make, **traits)


def long_chunk(shape: AttentionShape, make: Inputs) -> Trial:
    """A chunk that begins within its square and has a prefix, beside a sequence that decodes."""
    tokens, length = prefill.GRANULE // 8, 3 * prefill.GRANULE // 2
    trial = paged.attention(shape._replace(window=False), tokens, length, make)
    chunks = [prefill.Chunk(0, 0, length - tokens, tokens)]
    available = prefill.is_available(make.device, make.dtype, shape.head_size)
    return replace(trial, op=partial(prefill.attend, chunks if available else []))


def _cutlass_matmul(make: Inputs) -> Trial:
    x, weight = make.rows(130), make.floats(264, 256) / 16
    has_it = has_hopper_kernel("cutlass_matmul", make.device)
    return Trial(
        cutlass_matmul if has_it else torch.nn.functional.linear, reference.linear, (x, weight)
    )


def same_bits(make: Inputs) -> Trial:
    """Whether many tokens get the bits that a few do, from a batch-invariant 16-bit layer.

    Each sum's terms cancel. What is left is its rounding, which shows any other order or precision.
    """
    half, weight = make.rows(MOST_OWN_TOKENS + 8, 96), make.floats(16, 96)
    x, packed = torch.cat([half, -half.flip(1)], 1), torch.cat([weight, weight.flip(1)], 1) * 256
    layer = ops.pack_linear(packed)

    def differences(x: Tensor) -> Tensor:
        return (ops.linear(x, layer)[-16:] != ops.linear(x[-16:], layer)).sum()

    return Trial(differences, lambda _: torch.tensor(0), (x,))


def _gather_keys(make: Inputs) -> Trial:
    def expected(cache: ops.KVCache, pages: Tensor) -> list[Tensor]:
        both = (each[pages].transpose(1, 2).flatten(0, 1) for each in (cache.keys, cache.values))
        return [torch.cat([each[9:30], torch.zeros_like(each[:3])]) for each in both]

    ours = partial(prefill.gather_keys, first=9, tokens=24, length=30, dtype=make.dtype)
    return Trial(ours, expected, (make.cache(), make.tensor([4, 1])))


def _merge_attention(make: Inputs) -> Trial:
    def ours(*parts: Tensor) -> tuple[Tensor, Tensor]:
        merged = torch.empty_like(parts[0]), torch.empty_like(parts[1])
        _C.merge_attention(*merged, *parts)
        return merged

    def expected(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
        share = (b_lse - a_lse).sigmoid()[..., None]
        return a.float().lerp(b, share).to(a.dtype), a_lse.logaddexp(b_lse)

    part, rest = make.floats(3, 2, 16), make.parameters(3, 2, 16)
    return Trial(ours, expected, (part, make.parameters(3, 2), rest, make.parameters(3, 2)))


def _in_16_bits(prepare: Prepare, make: Inputs) -> Trial:
    dtype = torch.float16 if make.dtype == torch.float32 else make.dtype
    trial = prepare(Inputs(make.device, dtype))
    return replace(trial, tolerance=max(trial.tolerance, TOLERANCE[dtype]))


_TRIALS: dict[str, Prepare] = {
    **{f"split {kind}": partial(split_matmul, kind, 33) for kind in ("int8", "fp8", "fp8-block")},
    **{f"grouped {kind}": partial(grouped_experts, kind, 5) for kind in ("dense", "fp8-block")},
    "cutlass_matmul": _cutlass_matmul,
    "gather_keys": _gather_keys,
    "merge_attention": _merge_attention,
    "cudnn attention": partial(long_chunk, AttentionShape()),
}
HOPPER_TRIALS: dict[str, Prepare] = {
    name: partial(_in_16_bits, prepare) for name, prepare in _TRIALS.items()
}
"""The trials for any GPU. Where it lacks a library's kernel, they try what it uses instead."""
