"""Quantising to 8 bits, and multiplying the results.

A GPU has kernels for symmetric scales for each token and for the product. All else is a few torch
ops, since the engine's CPU kernels quantise inside their products.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.ops.compat.adapt import expect_shape, rows
from octavo.ops.gemm import w8a8
from octavo.ops.quant.inputs import SCALE_BLOCK, InputFormat, quantize
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.registry import registered

_FP8, _FP8_MAX = torch.float8_e4m3fn, 448
_LEAST = 1e-30  # Stands in for the range of a row of zeros.


def _fake_fp8(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    tokens = torch.sym_max(input.shape[0], num_token_padding or 0)
    dynamic = (tokens, 1) if use_per_token_if_dynamic else (1,)
    scales = input.new_empty(dynamic if scale is None else scale.shape, dtype=torch.float32)
    return input.new_empty(tokens, input.shape[1], dtype=_FP8), scales


@registered(fake=_fake_fp8)
def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
) -> tuple[Tensor, Tensor]:
    """`[tokens, width]` `input / scale` as float8_e4m3fn, saturated, and the float32 scale.

    Without a `scale` of one element, it is the largest magnitude over 448: `[1]`, or `[tokens, 1]`
    if `use_per_token_if_dynamic`. `scale_ub` bounds that magnitude. `num_token_padding` adds rows
    of zeros until there are that many.
    """
    if input.ndim != 2:
        raise ValueError(f"input must have shape [tokens, width], not {list(input.shape)}")
    if (missing := (num_token_padding or 0) - len(input)) > 0:
        input = torch.nn.functional.pad(input, (0, 0, 0, missing))
    if scale is not None:
        scale = _static("scale", scale, torch.float32)
    elif use_per_token_if_dynamic and scale_ub is None and _has_kernel(input):
        return _by_token(input, _FP8)
    else:
        most = input.abs().amax(1, keepdim=True).float()
        if not use_per_token_if_dynamic:
            most = most.amax(0) if len(most) else most.new_zeros(1)
        if scale_ub is not None:
            most = most.minimum(_static("scale_ub", scale_ub, torch.float32).view(()))
        scale = most.clamp(min=_LEAST) / _FP8_MAX
    values = (input.float() / scale.view(-1, 1)).clamp_(-_FP8_MAX, _FP8_MAX)
    return values.to(_FP8).contiguous(), scale


def _fake_int8(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    each = input.flatten(0, -2).shape[0] if input.ndim > 1 else 1, 1
    scales = input.new_empty(each if scale is None else scale.shape, dtype=torch.float32)
    zeros = input.new_empty(each if azp is None else azp.shape, dtype=torch.int32)
    return input.new_empty(input.shape, dtype=torch.int8), scales, None if symmetric else zeros


@registered(
    fake=_fake_int8,
    schema="(Tensor input, Tensor? scale=None, Tensor? azp=None, bool symmetric=True) "
    "-> (Tensor, Tensor, Tensor?)",
)
def scaled_int8_quant(
    input: Tensor, scale: Tensor | None = None, azp: Tensor | None = None, symmetric: bool = True
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`[..., width]` `input / scale + azp` as int8, the float32 scale, and the int32 zero point.

    Give a `scale`, and unless `symmetric` an `azp`, of one element each. Or give neither, and get
    them for each token, as `[tokens, 1]`. If `symmetric`, the zero point is None.
    """
    if (azp is not None) != (scale is not None and not symmetric):
        raise ValueError("give azp if, and only if, there is a scale and symmetric is False")
    x = rows(input)
    if scale is not None:
        scale = _static("scale", scale, torch.float32)
        azp = None if azp is None else _static("azp", azp, torch.int32)
    elif symmetric and _has_kernel(x):
        values, scale = _by_token(x, torch.int8)
        return values.view(input.shape), scale, None
    elif symmetric:
        scale = x.abs().amax(1, keepdim=True).float().clamp(min=_LEAST) / 127
    else:
        low, high = x.float().aminmax(dim=1, keepdim=True)
        scale = torch.where(high > low, high - low, high.abs()).clamp(min=_LEAST) / 255
        azp = (-128 - low / scale).round().int()
    values = (x.float() / scale.view(-1, 1)).round_() + (0 if azp is None else azp.view(-1, 1))
    return values.clamp_(-128, 127).to(torch.int8).contiguous().view(input.shape), scale, azp


def _fake_mm(a: Tensor, b: Tensor, *others: Any) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[1], dtype=others[2])


@registered(fake=_fake_mm)
def cutlass_scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """`(scale_a * a) @ (scale_b * b) + bias`, in float16 or bfloat16.

    `a` is `[..., K]` and `b` is a column-major `[K, N]`, both int8 or both float8_e4m3fn. On a GPU,
    16 divides K and 8 divides N. Scales are float32: one for the tensor, or one for each row of `a`
    or column of `b`. FP8 on Hopper or a CPU also takes blocks: `[M, K / 128]` and
    `[K / 128, N / 128]`.
    """
    multiply = w8a8.cutlass_scaled_mm if is_gpu(a.device) else _multiply_on_cpu
    out = multiply(rows(a), b, scale_a, scale_b, out_dtype, bias)
    return out.view(*a.shape[:-1], out.shape[1])


def _multiply_on_cpu(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype, bias: Tensor | None
) -> Tensor:
    if a.dtype != b.dtype or a.dtype not in (torch.int8, _FP8):
        raise ValueError(f"a and b must both be int8 or float8_e4m3fn, not {a.dtype}, {b.dtype}")
    if dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"out_dtype must be float16 or bfloat16, not {dtype}")
    if b.shape[:-1] != a.shape[1:]:
        raise ValueError(f"b must have shape [{a.shape[1]}, N], not {list(b.shape)}")
    if bias is not None:
        expect_shape("bias", bias, b.shape[1])
    if scale_a.ndim == 2 and scale_a.shape[1] > 1:
        scale_a = scale_a.repeat_interleave(SCALE_BLOCK, 1)
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 0).repeat_interleave(SCALE_BLOCK, 1)
    else:
        scale_a, scale_b = scale_a.reshape(-1, 1), scale_b.reshape(1, -1)
    for name, scale, x in ("scale_a", scale_a, a), ("scale_b", scale_b, b):
        if any(size not in (1, full) for size, full in zip(scale.shape, x.shape, strict=True)):
            raise ValueError(f"{name} must be one scale, one for each row or column, or blocks")
    out = (a.float() * scale_a) @ (b.float() * scale_b)
    return (out if bias is None else out + bias).to(dtype)


def _static(name: str, value: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise ValueError(f"{name} must be a tensor of one element")
    return value.to(dtype, copy=True)  # An op may not return its own argument.


def _has_kernel(x: Tensor) -> bool:
    return is_gpu(x.device) and x.shape[1] % 16 == 0


def _by_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    result = quantize(x.clone() if x.data_ptr() % 16 else x, InputFormat(dtype))
    return result.values, result.scales.view(-1).view(-1, 1)  # With the strides of a new tensor.
