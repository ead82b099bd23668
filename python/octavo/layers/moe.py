"""The routed experts of a block."""

import math
from functools import partial

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.base import Layer
from octavo.weights.formats import Quantization
from octavo.weights.loader import ExpertMatrix, Loader
from octavo.weights.repository import LoadError
from octavo.weights.shard_spec import WHOLE
from octavo.weights.unstacked import Stacking


class Experts(Layer):
    """A block's `count` MLPs. A checkpoint has a module for each, or stacks them all."""

    num_tokens: Tensor | None = None
    """The number of rows that are not padding, if the runner pads its steps."""

    def __init__(
        self,
        name: str,
        count: int,
        width: int,
        inner: int,
        activation: ops.Activation | ops.ClampedSwiGLU,
        *,
        gated: bool = True,
        bias: bool = False,
        stacking: Stacking | None = None,
    ) -> None:
        super().__init__()
        self.name = name
        self.count = count
        self.width = width
        self.inner = inner
        self.activation = activation
        self.gated = gated
        self.has_bias = bias
        self.stacking = stacking or Stacking()
        self.shards = WHOLE, WHOLE
        """This rank's part of each expert's first matrix, and of its second."""
        self.held = range(count)
        """This rank's experts."""

    @property
    def is_divided(self) -> bool:
        """Whether other ranks hold some of the experts."""
        return len(self.held) < self.count

    @property
    def weight_count(self) -> int:
        return len(self.held) * sum(map(math.prod, self._held_shapes()))

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        scheme = quantization.scheme(f"{self.name}.0.down_proj", "block", device)
        if scheme is None:
            return super().weight_bytes(dtype, device, quantization)
        return len(self.held) * sum(scheme.bytes_of(*shape) for shape in self._held_shapes())

    def load(self, loader: Loader) -> None:
        name, count, width, inner = self.name, self.count, self.width, self.inner
        (up, down), held = self.shards, self.held
        first: ExpertMatrix = "gate_up_proj" if self.gated else "up_proj"
        read = partial(loader.expert, name, stacking=self.stacking)
        try:
            self.packed = ops.pack_experts(
                len(held),
                lambda i: read(held[i], first, count, self._up_rows, width, shard=up),
                lambda i: read(held[i], "down_proj", count, width, inner, shard=down),
                gated=self.gated,
                biases=self._biases(loader, first) if self.has_bias else None,
            )
        except LoadError:
            raise
        except ValueError as error:
            raise LoadError(
                f"cannot fuse {self.name}: {error}. Use a checkpoint that stores a block's experts "
                f"alike."
            ) from None
        if loader.dtype != torch.float32:
            self.packed = self.packed.rounding_inputs()

    def forward(
        self,
        x: Tensor,
        routing: ops.Routing,
        shared: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> Tensor:
        return ops.fused_moe(
            x,
            self.packed,
            *routing,
            self.activation,
            shared=shared,
            shared_gate=gate,
            num_tokens=self.num_tokens,
        )

    def _biases(self, loader: Loader, first: ExpertMatrix) -> tuple[Tensor, Tensor]:
        def read(matrix: ExpertMatrix, rows: int) -> Tensor:
            stored = loader.tensor(f"{self.name}.{matrix}.bias", self.count, rows)
            own = stored[self.held.start : self.held.stop]
            return own.to(loader.device, torch.float32, copy=True).T

        up, down = read(first, self._up_rows), read("down_proj", self.width)
        if self.stacking.interleaved:
            up = torch.cat([up[0::2], up[1::2]])
        return self.shards[0].of_bias(up).T, self.shards[1].of_bias(down).T

    @property
    def _up_rows(self) -> int:
        return self.inner * (2 if self.gated else 1)

    def _held_shapes(self) -> list[tuple[int, int]]:
        up, down = self.shards
        return [up.shape(self._up_rows, self.width), down.shape(self.width, self.inner)]


class RoutingBias(Layer):
    """A number for each expert that is added to its score, only to choose among them."""

    def __init__(self, name: str, experts: int) -> None:
        super().__init__()
        self.name = name
        self.experts = experts

    @property
    def weight_count(self) -> int:
        return self.experts

    def load(self, loader: Loader) -> None:
        self.values = loader.vector(self.name, self.experts)


class RoutingTable(Layer):
    """The experts that each token of the vocabulary goes to."""

    def __init__(self, name: str, vocabulary: int, top_k: int, experts: int) -> None:
        super().__init__()
        self.name = name
        self.shape = vocabulary, top_k
        self.experts = experts

    @property
    def weight_count(self) -> int:
        return math.prod(self.shape)

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        return self.weight_count * torch.int32.itemsize

    def load(self, loader: Loader) -> None:
        table = loader.integers(self.name, *self.shape)
        if loader.checkpoint.is_dummy:  # Spread evenly, as a real one is.
            table.copy_(torch.arange(self.weight_count).view(self.shape) % self.experts)
        if table.min() < 0 or table.max() >= self.experts:
            raise LoadError(
                f"tensor {self.name} names an expert beyond the {self.experts} in config.json. The "
                f"two must come from the same model."
            )
        self.values = table.to(loader.device, torch.int32)
