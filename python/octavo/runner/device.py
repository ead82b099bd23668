"""Choosing a device, and moving small arrays to and from it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from octavo.core.validation import InvalidValue


def resolve_device(name: str) -> torch.device:
    if name not in ("auto", "cpu"):
        raise InvalidValue(f"device={name!r}: this build has CPU kernels only; use cpu", "device")
    return torch.device("cpu")


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Host values as a contiguous tensor on the device, without waiting for it."""
    return torch.from_numpy(np.ascontiguousarray(values, dtype)).to(device, non_blocking=True)


def download(*tensors: Tensor) -> Callable[[], list[Any]]:
    """Start fetching tensors. Calling the result waits, and gives each as a list."""
    return lambda: [tensor.tolist() for tensor in tensors]
