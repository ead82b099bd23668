"""Conversions from the shapes and index types of vLLM's ops to those of the kernels."""

import torch
from torch import Tensor


def indices(tensor: Tensor) -> Tensor:
    """Indices as contiguous int32. One that does not fit stays out of range, and does not wrap."""
    if tensor.dtype == torch.int64:
        tensor = tensor.clamp(-1, 2**31 - 1).int()
    return tensor.contiguous()


def rows(tensor: Tensor) -> Tensor:
    """`[..., width]` as `[tokens, width]`: a view if there is one that the kernels can read."""
    if tensor.ndim == 0:
        raise ValueError("expected a tensor of shape [..., width], not a scalar")
    flat = tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.shape[-1])
    return flat if flat.stride(1) == 1 else flat.contiguous()


def write_back(tensor: Tensor, reshaped: Tensor) -> None:
    """Copy a kernel's output from `reshaped` to `tensor`, unless it is a view of that."""
    if reshaped.data_ptr() != tensor.data_ptr():
        tensor.copy_(reshaped.view(tensor.shape))


def expect_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
