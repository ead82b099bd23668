"""Linear layers that have a matrix for each head, or each group of heads."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.weights.formats import Quantization, Role
from octavo.weights.loader import Loader
from octavo.weights.shard_spec import ShardSpec


class _ByGroup(Layer):
    """A checkpoint's `[groups * rows, columns]` weight, of which a rank holds some groups."""

    def __init__(self, name: str, groups: int, rows: int, columns: int) -> None:
        super().__init__()
        self.name = name
        self._groups, self._rows, self._columns = groups, rows, columns
        self._held, self._held_columns = range(groups), range(columns)

    @property
    def weight_count(self) -> int:
        return len(self._held) * self._rows * len(self._held_columns)

    def keep_groups(self, held: range, columns: range | None = None) -> None:
        """With only some `columns`, the result is a part of a sum."""
        self._held, self._held_columns = held, columns or self._held_columns

    def _read(self, loader: Loader, role: Role) -> list[ops.Weight]:
        """The matrix of each group that this rank holds."""
        rows, held = self._rows, self._held
        columns = self._held_columns if len(self._held_columns) < self._columns else None
        shard = ShardSpec((range(held.start * rows, held.stop * rows),), columns)
        weight = loader.linear(
            self.name, self._groups * rows, self._columns, shard=shard, role=role
        )
        return [weight[first : first + rows] for first in range(0, len(weight), rows)]

    @staticmethod
    def _pack(matrices: Sequence[ops.Weight], dtype: torch.dtype) -> ops.PackedGroups:
        packed = ops.pack_grouped(matrices, dtype)
        return packed if dtype == torch.float32 else packed.rounding_inputs()


class GroupedLinear(_ByGroup):
    """A block-diagonal layer, from `[tokens, groups, in_features]` to `[..., out_features]`."""

    def __init__(self, name: str, groups: int, in_features: int, out_features: int) -> None:
        super().__init__(name, groups, out_features, in_features)

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        scheme = None if ops.is_gpu(device) else quantization.scheme(self.name, "block", device)
        if scheme is None:
            return super().weight_bytes(dtype, device, quantization)
        return len(self._held) * scheme.bytes_of(self._rows, len(self._held_columns))

    def load(self, loader: Loader) -> None:
        # A GPU keeps floats, so rounding them as they load would gain nothing.
        role: Role = "exact" if ops.is_gpu(loader.device) else "block"
        self.matrices = self._pack(self._read(loader, role), loader.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return ops.grouped_linear(x, self.matrices)


class LatentExpansion(_ByGroup):
    """The matrix that would expand a latent vector to each head's key and value, absorbed.

    No key or value is ever formed. A query is taken into the latent space by the transpose of its
    head's key rows, and only the weighted sum of latent vectors is expanded. Scales do not survive
    the transposition, so a quantised weight is kept as floats.
    """

    def __init__(
        self, name: str, heads: int, latent_size: int, key_size: int, value_size: int
    ) -> None:
        super().__init__(name, heads, key_size + value_size, latent_size)
        self._key_size = key_size

    def load(self, loader: Loader) -> None:
        heads = [
            head if isinstance(head, Tensor) else head.dequantize().to(loader.dtype)
            for head in self._read(loader, "exact")
        ]
        self.keys = self._pack([head[: self._key_size].T for head in heads], loader.dtype)
        self.values = self._pack([head[self._key_size :] for head in heads], loader.dtype)

    def absorb(self, query: Tensor, out: Tensor) -> None:
        """Write queries whose products with a latent vector are those of `query` with its keys."""
        ops.grouped_linear(query, self.keys, out)

    def forward(self, latent: Tensor) -> Tensor:
        """Each head's value of its own latent vector, `[tokens, heads, value_size]`."""
        return ops.grouped_linear(latent, self.values)
