"""The trials of linear layers, tables and adapters."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import Trial
from octavo.ops.checks.trials.inputs import EIGHT_BITS, FP8, TF32, WIDTH, Inputs, named
from octavo.ops.gemm.w8a8 import W8A8Linear
from octavo.ops.quant.rotated import RotatedWeight
from octavo.ops.rowwise import native_activation
from octavo.ops.runtime.native import _C


def linear(kind: str, tokens: int, make: Inputs, parts: int = 0) -> Trial:
    """`parts` is for a layer with 8-bit inputs: see `cutlass_scaled_mm`."""
    width = 1536 if tokens == 1 or parts else WIDTH  # So deep a product is split along K.
    weight, bias = make.weight(kind, 128, width), make.normal(128).to(make.dtype)
    packed = ops.pack_linear(weight.to(make.device), bias.to(make.device), gated=True)
    packed = packed.rounding_inputs() if kind in ops.BLOCK_TYPES else packed
    packed = replace(packed, parts=parts) if isinstance(packed, W8A8Linear) else packed
    x = make.rows(tokens, width)
    if packed.input_format:  # FP8 holds these exactly, so rounding cannot pass for a fault.
        x = (3 * x).round().clamp(-7, 7) / 4
        x[:, ::128] = 7 / 4
    return Trial(
        lambda x: ops.linear(x, packed, "silu"),
        lambda x: reference.linear(x, weight, bias, "silu", gated=True),
        (x,),
        tolerance=make.rounding(kind),
    )


DENSE_SHAPES = (1, 128), (40, 2048), (70, 8192), (130, 8192)
"""Tokens and rows that between them reach each tile of `dense_matmul`, on an H100."""


def dense_matmul(tokens: int, rows: int, make: Inputs) -> Trial:
    weight, bias = make.floats(rows, 72) / 8, make.floats(rows)

    def ours(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        out = x.new_empty(tokens, rows // 2)
        _C.dense_matmul(out, x, weight, bias, native_activation("silu"), True)
        return out

    theirs = partial(reference.linear, activation="silu", gated=True)
    return Trial(ours, theirs, (make.rows(tokens, 72), weight, bias))


def table(kind: str, make: Inputs) -> Trial:
    """A trial of `embed`, from a table of blocks."""
    weight = make.weight(kind, 21)
    packed, dense = ops.pack_linear(weight.to(make.device)), ops.dequantize(weight)
    return Trial(
        lambda out, ids: ops.embed(out, packed, ids, scale=3.0),
        lambda out, ids: reference.embed(out, dense, ids, scale=3.0),
        (make.rows(3), make.tensor([20, 0, 7])),
    )


def linear_rounding(tokens: int, make: Inputs) -> Trial:
    """Its inputs need no rounding, so even a level that multiplies in bfloat16 must be exact."""
    weight, x = make.normal(80, 200).bfloat16(), make.normal(tokens, 200).bfloat16().float()
    packed = ops.pack_linear(weight).rounding_inputs()
    return Trial(lambda x: ops.linear(x, packed), lambda x: reference.linear(x, weight), (x,))


def linear_rotated(tokens: int, make: Inputs) -> Trial:
    codes = (make.normal(80, 512) * 20).to(torch.int8)
    weight = RotatedWeight(codes, make.normal(80, 1).sigmoid() / 64, 512, 512)
    packed, x = ops.pack_linear(weight), make.normal(tokens, 512)
    calls = (lambda x: ops.linear(x, packed)), (lambda x: reference.linear(x, weight))
    return Trial(*calls, (x,), tolerance=EIGHT_BITS)


def grouped_linear(make: Inputs) -> Trial:
    matrices = [make.weight("dense", 40, 128) for _ in range(3)]
    packed = ops.pack_grouped([matrix.to(make.device) for matrix in matrices])
    return Trial(
        lambda x: ops.grouped_linear(x, packed),
        lambda x: reference.grouped_linear(x, matrices),
        (make.rows(5, 3 * 128).unflatten(1, (3, -1)),),
        tolerance=TF32 if make.on_gpu else 0,
    )


def gather_rows(stored: torch.dtype | None, make: Inputs) -> Trial:
    """A table of uint8 is NVFP4."""
    table, scales = make.floats(6, 32, dtype=stored), None
    if stored == torch.uint8:
        table, scales = make.parameters(6, 4).view(stored), make.floats(6, 2, dtype=FP8)
    out, ids = make.rows(2, 96).unflatten(1, (3, 32)), make.tensor([[9, 3, 4], [10, 7, 4]])
    return named("gather_rows", out, table, ids, scales, 0.5, first=4)


def lora(lookup: bool, make: Inputs) -> Trial:
    pairs = [((make.normal(r, WIDTH) / 16).to(make.dtype), make.normal(48, r)) for r in (16, 4)]
    adapters = [[(a, (b / 4).to(make.dtype))] for a, b in pairs]
    bank = ops.AdapterBank.allocate(2, 16, WIDTH, [48], make.dtype, make.device, lookup=lookup)
    for slot, adapter in enumerate(adapters):
        bank.write(slot, adapter)

    def ours(out: Tensor, x: Tensor, *lists: Tensor) -> None:
        shrink, segments = ops.lora_lookup if lookup else ops.lora_shrink, ops.Segments(*lists)
        ops.lora_expand(out, shrink(x, bank, segments), bank, segments)

    def theirs(out: Tensor, x: Tensor, *lists: Tensor) -> None:
        shrink = reference.lora_lookup if lookup else reference.lora_shrink
        segments = ops.Segments(*lists)
        reference.lora_expand(out, shrink(x, adapters, segments), adapters, segments, [48])

    x, lists = make.tensor([9, 200, 0]) if lookup else make.rows(3), ([2, 0, 1], [0, 2, 3])
    return Trial(ours, theirs, (make.rows(3, 48) / 16, x, *map(make.tensor, lists)))
