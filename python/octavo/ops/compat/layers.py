"""Norms, activations and rotary. Tensors are float32, bfloat16 or float16, and all of one type."""

import torch
from torch import Tensor

from octavo.ops.attention import rotate_and_cache
from octavo.ops.compat.adapt import expect_shape, indices, rows, write_back
from octavo.ops.rowwise import Activation, native_activation
from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import registered


@registered("out")
def rms_norm(out: Tensor, input: Tensor, weight: Tensor, eps: float) -> None:
    """Write the RMSNorm of `[..., width]` `input` to `out`. `weight` is `[width]`."""
    expect_shape("out", out, *input.shape)
    target = rows(out)
    _C.norm(target, rows(input), None, weight, None, eps, False, 1.0)
    write_back(out, target)


@registered("input", "residual")
def fused_add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """Add `[..., width]` `input` to `residual`, and replace `input` by the RMSNorm of the sum."""
    expect_shape("residual", residual, *input.shape)
    x, trunk = rows(input), rows(residual)
    _C.norm(x, x, trunk, weight, None, eps, False, 1.0)
    write_back(input, x)
    write_back(residual, trunk)


@registered("out")
def silu_and_mul(out: Tensor, input: Tensor) -> None:
    """`out = silu(input[..., :width]) * input[..., width:]`, for an `out` of `[..., width]`."""
    _gated(out, input, "silu")


@registered("out")
def gelu_and_mul(out: Tensor, input: Tensor) -> None:
    """`silu_and_mul`, with the exact GELU."""
    _gated(out, input, "gelu")


@registered("out")
def gelu_tanh_and_mul(out: Tensor, input: Tensor) -> None:
    """`silu_and_mul`, with GELU's tanh approximation."""
    _gated(out, input, "gelu_tanh")


@registered("query", "key")
def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Rotate `query` and `key` in place.

    `positions` is `[tokens]` or `[batch, tokens]`. To that shape, `query` and `key` add
    `[heads * head_size]` or `[heads, head_size]`. A row of the `[max_positions, rotary_size]`
    `cos_sin_cache` holds cosines, then sines; in float32 it is read where it lies. `is_neox` pairs
    channel `i` with `i + rotary_size / 2`, and not with its neighbour.
    """

    def heads(name: str, x: Tensor) -> Tensor:
        width = x.shape[positions.ndim :].numel()
        if x.shape[: positions.ndim] != positions.shape or head_size < 1 or width % head_size:
            raise ValueError(
                f"{name} must have whole heads of {head_size} for each of "
                f"{list(positions.shape)} positions, not shape {list(x.shape)}"
            )
        x = x.reshape(positions.numel(), width // head_size, head_size)
        return x if x.stride(2) == 1 else x.contiguous()

    at, table = indices(positions.flatten()), cos_sin_cache
    if table.dtype != torch.float32:
        table = table.index_select(0, at).float()
        at = torch.arange(len(at), dtype=torch.int32, device=at.device)
    q = heads("query", query)
    if key is None:
        rotate_and_cache(None, q, positions=at, cos_sin=table, interleaved=not is_neox)
    else:
        k = heads("key", key)
        rotate_and_cache(q, k, positions=at, cos_sin=table, interleaved=not is_neox)
        write_back(key, k)
    write_back(query, q)


def _gated(out: Tensor, input: Tensor, activation: Activation) -> None:
    target = rows(out)
    expect_shape("input", input, *out.shape[:-1], 2 * out.shape[-1])
    _C.activate(target, rows(input), native_activation(activation), True)
    write_back(out, target)
