"""From the shapes and index types that vLLM's ops take to those that the kernels do."""

import torch
from torch import Tensor


def indices(tensor: Tensor) -> Tensor:
    """As contiguous int32. An index that does not fit stays out of range, and does not wrap."""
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
    """After a kernel has written to `reshaped`, which may have been a copy of `tensor`."""
    if reshaped.data_ptr() != tensor.data_ptr():
        tensor.copy_(reshaped.view(tensor.shape))


def expect_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
