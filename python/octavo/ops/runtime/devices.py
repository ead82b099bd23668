"""Facts about this build's GPU backend, and about the devices that it runs on."""

import torch

from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import constant


def build_backend() -> str:
    """`cpu`, `cuda` or `rocm`. Every build has the CPU kernels."""
    return _C.backend()


def gpu_architectures() -> list[str]:
    """The architectures that the GPU kernels were compiled for, as in `OCTAVO_GPU_ARCHS`."""
    return _C.gpu_architectures().split()


@constant
def is_gpu(device: torch.device) -> bool:
    """Whether tensors on `device` go to the GPU kernels, and so take their layouts."""
    return device.type != "cpu" or _C.gpu_is_emulated()


def activation_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype that a model computes in. On a CPU that is float32, whatever its weights are."""
    return dtype if is_gpu(device) else torch.float32


@constant
def gpu_processors(device: torch.device) -> int:
    """How many multiprocessors `device` has. Raises, with a cure, if the build cannot use it."""
    return _C.gpu_processors(device.index or 0)


@constant
def gpu_capability(device: torch.device) -> int:
    """The architecture of the code that runs on `device`, as in sm_80. On AMD it is 0."""
    return _C.gpu_capability(device.index or 0)
