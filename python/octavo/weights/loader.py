"""What a layer loads its weights through."""

from dataclasses import dataclass

import torch
from torch import Tensor

from octavo.ops import Weight, is_gpu
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.repository import LoadError

_FLOATS = torch.float32, torch.bfloat16, torch.float16


@dataclass(frozen=True)
class Loader:
    """Reads a checkpoint's tensors in the types that kernels take, for one device."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device

    def vector(self, name: str, size: int) -> Tensor:
        """A bias or a norm's weight: small, so always float32."""
        return self._read(name, size).to(self.device, torch.float32, copy=True)

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        """A weight matrix, for the caller to pack or copy."""
        matrix = self._read(name, rows, columns)
        # CPU kernels widen exactly, so float32 arithmetic needs no float32 copy of the weights.
        as_stored = not is_gpu(self.device) and self.dtype == torch.float32
        return matrix.to(self.device, matrix.dtype if as_stored else self.dtype)

    def linear(self, module: str, rows: int, columns: int, *, transposed: bool = False) -> Weight:
        """A linear layer's `[rows, columns]` weight, dense or quantised, for the caller to pack."""
        if transposed:
            return self.matrix(f"{module}.weight", columns, rows).T
        return self.matrix(f"{module}.weight", rows, columns)

    def _read(self, name: str, *shape: int) -> Tensor:
        tensor = self.checkpoint.read(name, *shape)
        if tensor.dtype not in _FLOATS:
            raise LoadError(
                f"tensor {name} is {tensor.dtype}, but config.json does not say that the model is "
                f"quantised. Use a float32, bfloat16 or float16 checkpoint."
            )
        return tensor
