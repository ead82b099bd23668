"""Choosing a device, and moving small arrays to and from it."""

import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from octavo import ops
from octavo.core.validation import InvalidValue
from octavo.ops.runtime.memory import lazy_zeros

_DRIVERS = {"cuda": Path("/dev/nvidiactl"), "rocm": Path("/dev/kfd")}


def resolve_device(name: str, offset: int = 0) -> torch.device:
    """The device that `name` asks for. If that is a GPU, `offset` counts on from it."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name):
        raise InvalidValue(f"device must be auto, cpu, cuda or cuda:N, not {name!r}", "device")
    if name == "cpu":
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0) + offset
    obstacle = _gpu_obstacle(index)  # This opens a context, so it must touch no other GPU.
    if obstacle is None:
        return torch.device("cuda", index)
    if offset and _present_backend() == ops.build_backend() and torch.cuda.device_count():
        name = f"cuda:{index}"  # The first rank has a GPU, so this one must too.
    if name != "auto":
        raise InvalidValue(f"device={name!r}: {obstacle}", "device")
    if _present_backend():
        warnings.warn(f'Running on the CPU: {obstacle}. device="cpu" hides this.', stacklevel=2)
    return torch.device("cpu")


def _present_backend() -> str | None:
    """The backend that this machine's GPU calls for, whether or not torch can use it."""
    if torch.cuda.is_available():
        return "rocm" if torch.version.hip else "cuda"
    return next((backend for backend, driver in _DRIVERS.items() if driver.exists()), None)


def _gpu_obstacle(index: int) -> str | None:
    """Why that GPU cannot be used, or None if it can."""
    needed, built = _present_backend(), ops.build_backend()
    if needed is None:
        return "this machine has no GPU"
    if needed != built:
        return (
            f"this machine has a {needed} GPU, but Octavo was built for {built}. With its compiler "
            f"(nvcc or hipcc) on the PATH, rebuild from the source folder: "
            f"OCTAVO_BACKEND={needed} pip install --force-reinstall --no-deps --no-cache-dir ."
        )
    if index >= torch.cuda.device_count():
        return (
            f"torch {torch.__version__} sees {torch.cuda.device_count()} GPUs; check that it is a "
            f"{needed} build, and CUDA_VISIBLE_DEVICES"
        )
    try:
        # Unlike our own guard, torch's does not take memory on GPU 0 by switching back to it.
        with torch.cuda.device(index):
            ops.gpu_processors(torch.device("cuda", index))
    except RuntimeError as error:  # Built for other architectures.
        return str(error)
    return None


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Make a GPU current. Otherwise each op would switch back to GPU 0, and take memory there."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Host values as a contiguous tensor on the device, without waiting for it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    if device.type == "cpu":
        return tensor
    # Torch pools pinned buffers and reuses one only once its copy is done, so each step in flight
    # has staging of its own.
    return tensor.pin_memory().to(device, non_blocking=True)


class Mirrored:
    """An int32 tensor at a fixed address, and the host's copy. On a CPU they are one."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        self.tensor = self.host = lazy_zeros(shape, torch.int32, device)
        if ops.is_gpu(device):
            self.host = lazy_zeros(shape, torch.int32, torch.device("cpu"))

    def send(self, part: Any) -> None:
        """Copy a slice from the host to the device."""
        self.tensor[part] = upload(self.host.numpy()[part], self.tensor.device)


def download(*tensors: Tensor) -> Callable[[], Sequence[Tensor]]:
    """Start fetching tensors. Calling the result waits, and gives them in host memory."""
    if not tensors[0].is_cuda:
        return lambda: tensors
    staged = [torch.empty_like(t, device="cpu", pin_memory=True) for t in tensors]
    for target, tensor in zip(staged, tensors, strict=True):
        target.copy_(tensor, non_blocking=True)
    # An event, not the stream: by the time anyone waits, the next step is queued behind this one.
    arrived = torch.cuda.current_stream(tensors[0].device).record_event()

    def fetch() -> Sequence[Tensor]:
        arrived.synchronize()
        return staged

    return fetch
