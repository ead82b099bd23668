"""What this build can do with a GPU."""

import torch

from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import constant


def build_backend() -> str:
    """`cpu`, `cuda` or `rocm`. Every build has the CPU kernels."""
    return _C.backend()


def gpu_architectures() -> list[str]:
    """What the GPU kernels were compiled for, as `OCTAVO_GPU_ARCHS` spells it."""
    return _C.gpu_architectures().split()


@constant
def is_gpu(device: torch.device) -> bool:
    """Whether tensors on `device` go to the GPU kernels, and so take their layouts."""
    return device.type != "cpu" or _C.gpu_is_emulated()


def activation_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """What a model of this `dtype` computes in. A CPU takes float32, whatever it stores."""
    return dtype if is_gpu(device) else torch.float32


@constant
def gpu_processors(device: torch.device) -> int:
    """How many multiprocessors `device` has. If the build cannot run there, says how to rebuild."""
    return _C.gpu_processors(device.index or 0)


@constant
def gpu_capability(device: torch.device) -> int:
    """The architecture of the code that runs on `device`, as in sm_80. On AMD it is 0."""
    return _C.gpu_capability(device.index or 0)
