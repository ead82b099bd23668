"""The experts on CUTLASS's grouped GEMM, for Hopper. See `csrc/gpu/moe/grouped.cu`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from octavo.ops.gemm.hopper import group_workspace, has_hopper_kernel
from octavo.ops.moe.routing import moe_align_block_size
from octavo.ops.quant.inputs import SCALE_BLOCK
from octavo.ops.quant.scaled import Fp8Weight
from octavo.ops.quant.weights import Weight
from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.native import _C

if TYPE_CHECKING:
    from octavo.ops.moe.experts import PackedExperts
    from octavo.ops.moe.stack import Packing

FP8 = torch.float8_e4m3fn


def takes_fp8(weight: Weight) -> bool:
    """Whether this matrix of an expert can stay as it is, and have FP8 inputs."""
    return (
        isinstance(weight, Fp8Weight)
        and is_gpu(weight.device)
        and has_hopper_kernel("grouped_experts", weight.device)
        and all(size % SCALE_BLOCK == 0 for size in weight.shape)
        and weight.to_w8a8() is not None
    )


def takes_plain(experts: PackedExperts) -> bool:
    """Whether these are 16-bit experts, which both this kernel and Octavo's own can read."""
    matrix = experts.up[0]
    return (
        experts.all_codes == ["plain"]
        and experts.gate is None
        and matrix.itemsize == 2
        and experts.width % 8 == experts.inner % 8 == 0
        and has_hopper_kernel("grouped_experts", matrix.device)
    )


def pack_fp8(weight: Weight) -> Packing:
    """A matrix's values, the scales of its square blocks, and any of its rows."""
    operands = weight.to_w8a8() if isinstance(weight, Fp8Weight) else None
    if operands is None:
        raise ValueError("the experts differ in dtype or quantisation")
    values, scales, inputs = operands
    if inputs.by_block:
        return values, scales, None, None
    return (
        values,
        scales.new_ones([size // SCALE_BLOCK for size in values.shape]),
        scales[:, 0],
        None,
    )


def grouped_moe(
    x: Tensor,
    experts: PackedExperts,
    weights: Tensor,
    ids: Tensor,
    activation: tuple[Any, ...],
    shared: tuple[Tensor | None, Tensor | None],
    num_tokens: Tensor | None,
) -> Tensor:
    """`fused_moe`, given its activation as the kernel takes it. An id out of range adds nothing."""
    fp8 = experts.up[0].dtype == FP8
    if fp8 and x.dtype == torch.float32:
        output, gate = (None if each is None else each.bfloat16() for each in shared)
        narrow = x.bfloat16(), experts, weights, ids, activation, (output, gate), num_tokens
        return grouped_moe(*narrow).float()
    pairs, owners, _ = moe_align_block_size(ids, 1, experts.count, num_tokens=num_tokens)

    def layer(packing: Packing, bias: Tensor | None, rows: int, depth: int) -> tuple[Any, ...]:
        inputs = packing[0].new_empty(len(pairs), depth)
        scales = weights.new_empty(len(pairs), depth // SCALE_BLOCK) if fp8 else None
        products = x.new_empty(len(pairs), rows, dtype=torch.bfloat16 if fp8 else x.dtype)
        return *packing[:3], bias, inputs, scales, products

    width, inner = experts.width, experts.inner
    up = layer(experts.up, experts.up_bias, inner * (2 if experts.gated else 1), width)
    down = layer(experts.down, experts.down_bias, width, inner)
    out, lists = new_rows(x, width), (pairs, owners, torch.empty_like(pairs))
    _C.grouped_experts(
        out, x, weights, *lists, *up, *down, *activation, *shared, group_workspace(x)
    )
    return out
