"""The routed experts of a block."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader
from octavo.weights.repository import LoadError
from octavo.weights.unstacked import Unstacked


class Experts(Layer):
    """`count` gated MLPs. A checkpoint has a module for each, or tensors that stack them all."""

    def __init__(
        self, name: str, count: int, width: int, inner: int, activation: ops.Activation
    ) -> None:
        super().__init__()
        self.name = name
        self.count = count
        self.width = width
        self.inner = inner
        self.activation = activation

    @property
    def weight_count(self) -> int:
        return 3 * self.count * self.width * self.inner

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        scheme = quantization.scheme(f"{self.name}.0.down_proj", "block", device)
        if scheme is None:
            return super().weight_bytes(dtype, device, quantization)
        gate_up, down = (2 * self.inner, self.width), (self.width, self.inner)
        return self.count * (scheme.bytes_of(*gate_up) + scheme.bytes_of(*down))

    def load(self, loader: Loader) -> None:
        probes = (f"{self.name}.down_proj.{suffix}" for suffix in ("weight", "weight_packed"))
        stacked = any(loader.checkpoint.peek(name) is not None for name in probes)
        width, inner = self.width, self.inner

        def read(expert: int, module: str, rows: int, columns: int) -> ops.Weight:
            if not stacked:
                return loader.linear(f"{self.name}.{expert}.{module}", rows, columns)
            view = Unstacked(loader.checkpoint, self.count, expert)
            return replace(loader, checkpoint=view).linear(f"{self.name}.{module}", rows, columns)

        def gate_up(expert: int) -> ops.Weight:
            if stacked:
                return read(expert, "gate_up_proj", 2 * inner, width)
            return ops.concatenate(
                [read(expert, m, inner, width) for m in ("gate_proj", "up_proj")]
            )

        try:
            self.packed = ops.pack_experts(
                self.count, gate_up, lambda expert: read(expert, "down_proj", width, inner)
            )
        except LoadError:
            raise
        except ValueError as error:
            raise LoadError(
                f"cannot fuse {self.name}: {error}. Use a checkpoint that stores a block's experts "
                f"alike."
            ) from None

    def forward(
        self,
        x: Tensor,
        routing: ops.Routing,
        shared: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        return ops.fused_moe(
            x, self.packed, *routing, self.activation, shared=shared, shared_gate=gate
        )
