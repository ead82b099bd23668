"""What a layer loads its weights through."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from octavo.ops import Weight, is_gpu
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.formats import Quantization, Role
from octavo.weights.formats.base import FLOATS, Module
from octavo.weights.formats.kv_scales import read_kv_scales
from octavo.weights.repository import LoadError
from octavo.weights.rounding import quantize


@dataclass(frozen=True)
class Loader:
    """Reads a checkpoint's tensors in the types that kernels take, for one device."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    quantization: Quantization = field(default_factory=Quantization)

    def vector(self, name: str, size: int) -> Tensor:
        """A bias or a norm's weight: small, so always float32."""
        return self._read(name, size).to(self.device, torch.float32, copy=True)

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        """A weight matrix, for the caller to pack or copy."""
        return self._placed(self._read(name, rows, columns))

    def linear(
        self,
        module: str,
        rows: int,
        columns: int,
        *,
        transposed: bool = False,
        role: Role = "block",
    ) -> Weight:
        """A linear layer's `[rows, columns]` weight, dense or quantised, for the caller to pack."""
        format, made_up = self.quantization.format, self.checkpoint.made_up
        scheme = self.quantization.scheme(module, role, self.device)
        if format and not made_up:
            weight, scheme = format.read(Module(self.checkpoint, module, rows, columns)), None
            if weight is not None:
                return (
                    self._placed(weight) if isinstance(weight, Tensor) else weight.to(self.device)
                )
        name = f"{module}.weight"
        matrix = (
            self._read(name, columns, rows).T if transposed else self._read(name, rows, columns)
        )
        if scheme is None:
            return self._placed(matrix)
        return quantize(matrix.to(self.device), scheme, search=not made_up)

    def kv_scales(self, attention: str, kv_heads: int) -> Tensor | None:
        """What an FP8 cache divides this module's keys and values by, if the checkpoint says."""
        scales = read_kv_scales(Module(self.checkpoint, attention), kv_heads)
        return None if scales is None else scales.to(self.device)

    def _placed(self, matrix: Tensor) -> Tensor:
        # CPU kernels widen exactly, so float32 arithmetic needs no float32 copy of the weights.
        as_stored = not is_gpu(self.device) and self.dtype == torch.float32
        return matrix.to(self.device, matrix.dtype if as_stored else self.dtype)

    def _read(self, name: str, *shape: int) -> Tensor:
        tensor = self.checkpoint.read(name, *shape)
        if tensor.dtype not in FLOATS:
            raise LoadError(
                f"tensor {name} is {tensor.dtype}, but config.json does not say that the model is "
                f"quantised. Use a float32, bfloat16 or float16 checkpoint."
            )
        return tensor
