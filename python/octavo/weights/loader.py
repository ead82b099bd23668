"""The loader, which layers ask for their weights."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from octavo.ops import Weight, concatenate, dequantize, is_gpu
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.formats import Quantization, Role
from octavo.weights.formats.base import FLOATS, Module
from octavo.weights.formats.kv_scales import read_kv_scales
from octavo.weights.repository import LoadError
from octavo.weights.rounding import quantize
from octavo.weights.shard_spec import WHOLE, ShardSpec
from octavo.weights.tables import Table, join, read_pieces
from octavo.weights.unstacked import Stacking, Unstacked

ExpertMatrix = Literal["gate_up_proj", "up_proj", "down_proj"]


@dataclass(frozen=True)
class Loader:
    """A checkpoint's tensors, sharded, quantised and converted for one device's kernels."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device
    quantization: Quantization = field(default_factory=Quantization)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A float tensor as it is stored. Do not write to it, and copy what you keep."""
        return _floats(name, self.checkpoint.read(name, *shape))

    def vector(self, name: str, *shape: int) -> Tensor:
        """A bias or a norm's weight: small, so always float32."""
        return self.tensor(name, *shape).to(self.device, torch.float32, copy=True)

    def integers(self, name: str, *shape: int) -> Tensor:
        """A small int64 tensor, on the CPU."""
        if self.checkpoint.is_dummy:
            return (self.tensor(name, *shape).float().abs() * 2**40).long().cpu()
        stored = self.checkpoint.read(name, *shape)
        if stored.dtype not in (torch.int32, torch.int64):
            raise LoadError(
                f"tensor {name} is {stored.dtype}, not torch.int64, so its values are lost. Use a "
                f"checkpoint that was not converted so."
            )
        return stored.to("cpu", torch.int64, copy=True)

    def matrix(self, name: str, rows: int, columns: int) -> Tensor:
        """A weight matrix, for the caller to pack or copy."""
        return self._placed(self.tensor(name, rows, columns))

    def linear(self, module: str, rows: int, columns: int, **options: Any) -> Weight:
        """A linear layer's `[rows, columns]` weight, dense or quantised, for the caller to pack.

        The options are `shard`, `transposed` and `role`.
        """
        return self._linear(self.checkpoint, module, rows, columns, **options)

    def rows(self, module: str, chosen: tuple[int, ...], rows: int, columns: int) -> Tensor:
        """Some rows of a linear layer's `[rows, columns]` weight, as floats."""
        read = partial(self._linear, self.checkpoint, module, rows, columns, role="exact")
        weights = (read(ShardSpec((range(row, row + 1),))) for row in chosen)
        return self._placed(torch.cat(list(map(dequantize, weights))))

    def table(self, name: str, rows: int, width: int, held: range) -> Table:
        """The `held` rows of a very large table, quantised only if it is stored so."""
        pieces = read_pieces(self.checkpoint, name, rows, width, held)
        return join(pieces, len(held), self.device, self._matrix_dtype)

    def expert(
        self,
        name: str,
        index: int,
        matrix: ExpertMatrix,
        count: int,
        rows: int,
        columns: int,
        *,
        shard: ShardSpec,
        stacking: Stacking,
    ) -> Weight:
        """Like `linear`. Files have a module for each of `count` experts, or stack them all."""
        probes = (f"{name}.down_proj.{suffix}" for suffix in ("weight", "weight_packed", "blocks"))
        if any(self.checkpoint.peek(probe) is not None for probe in probes):
            view = Unstacked(self.checkpoint, count, index)
            read = partial(self._linear, view, f"{name}.{matrix}", rows, columns)
            if not (stacking.interleaved and matrix == "gate_up_proj"):
                return read(shard, stacking.transposed)
            gate = shard.rows[0] if shard.rows else range(rows // 2)
            pairs = read(ShardSpec((range(2 * gate.start, 2 * gate.stop),)), stacking.transposed)
            return concatenate([pairs[0::2], pairs[1::2]])
        modules = ["gate_proj", "up_proj"] if matrix == "gate_up_proj" else [matrix]
        parts = {f"{name}.{index}.{module}": rows // len(modules) for module in modules}
        return concatenate(
            [
                self._linear(self.checkpoint, module, parts[module], columns, own)
                for module, own in shard.by_part(parts).items()
            ]
        )

    def kv_scales(self, attention: str, kv_heads: int) -> Tensor | None:
        """The scales of this module's keys and values in an FP8 cache, if the files have them."""
        scales = read_kv_scales(Module(self.checkpoint, attention), kv_heads)
        return None if scales is None else scales.to(self.device)

    def _linear(
        self,
        checkpoint: Checkpoint,
        module: str,
        rows: int,
        columns: int,
        shard: ShardSpec = WHOLE,
        transposed: bool = False,
        role: Role = "block",
    ) -> Weight:
        format, is_dummy = self.quantization.format, checkpoint.is_dummy
        scheme = self.quantization.scheme(module, role, self.device)
        if format and not is_dummy:
            weight, scheme = format.read(Module(checkpoint, module, rows, columns)), None
            if weight is not None:
                return self._placed(shard.of(weight))
        stored = checkpoint.matrix(name := f"{module}.weight", rows, columns, transposed)
        if not isinstance(stored, Tensor):
            return self._placed(shard.of(stored))
        # The tensor is mapped, so other ranks' rows are never read.
        matrix = dequantize(shard.rows_of(_floats(name, stored)))
        if scheme is None:
            return self._placed(shard.columns_of(matrix))
        # A scale may cover a whole row, and must not depend on how many ranks there are.
        return shard.columns_of(quantize(matrix.to(self.device), scheme, search=not is_dummy))

    def _placed(self, matrix: Any) -> Any:
        if not isinstance(matrix, Tensor):
            return matrix.to(self.device)
        return matrix.to(self.device, self._matrix_dtype or matrix.dtype)

    @property
    def _matrix_dtype(self) -> torch.dtype | None:
        """None for as stored: CPU kernels widen exactly, so float32 needs no copy in float32."""
        return None if not is_gpu(self.device) and self.dtype == torch.float32 else self.dtype


def _floats(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in FLOATS:
        raise LoadError(
            f"tensor {name} is {tensor.dtype}, but config.json does not say that the model is "
            f"quantised. Use a float32, bfloat16 or float16 checkpoint."
        )
    return tensor
