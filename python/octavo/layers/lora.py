"""LoRA layers, which add to each row of a base layer's output the update of that row's adapter."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from octavo.core.options import LoraOptions
from octavo.layers.base import Layer
from octavo.ops import lora
from octavo.ops.rowwise import activated
from octavo.weights.formats import Quantization
from octavo.weights.loader import Loader
from octavo.weights.peft import Pair
from octavo.weights.shard_spec import ShardSpec


class LoraLayer(Layer):
    """A base layer, and room for the weights of `max_loras` adapters.

    `parts` maps the modules that `base` fuses to their numbers of outputs, and `shard` is this
    rank's part of the fused matrix.
    """

    segments: lora.Segments
    """Which rows use which adapter. The runner sets it, and refills it for each step."""
    inputs = None
    """The quantised input format: none, as an adapter reads its inputs unquantised."""
    takes_token_ids = False

    def __init__(
        self,
        base: Any,
        inputs: int,
        parts: Mapping[str, int],
        shard: ShardSpec,
        options: LoraOptions,
    ) -> None:
        super().__init__()
        self.base = base
        self._shards = shard.by_part(parts)
        widths = [self._shards[name].shape(size, inputs)[0] for name, size in parts.items()]
        self._sizes = options.max_loras, options.max_lora_rank, shard.shape(1, inputs)[1], widths

    def weight_bytes(
        self, dtype: torch.dtype, device: torch.device, quantization: Quantization
    ) -> int:
        return lora.AdapterBank.bytes_of(*self._sizes, dtype)

    def load(self, loader: Loader) -> None:
        self._bank = lora.AdapterBank.allocate(
            *self._sizes, loader.dtype, loader.device, lookup=self.takes_token_ids
        )

    def write(self, lora_index: int, pairs: Mapping[str, Pair]) -> None:
        """Store this rank's part of an adapter, whose A and B matrices are given by module."""
        held = [
            self._local_pair(pairs[name], shard) if name in pairs else None
            for name, shard in self._shards.items()
        ]
        self._bank.write(lora_index, held)

    def forward(self, x: Tensor) -> Tensor:
        out = self.base(x)
        low = lora.lora_shrink(x, self._bank, self.segments)
        lora.lora_expand(out, low, self._bank, self.segments)
        return out

    def _local_pair(self, pair: Pair, shard: ShardSpec) -> tuple[Any, Any]:
        return shard.columns_of(pair.a), shard.rows_of(pair.b)


class LoraLinear(LoraLayer):
    """A linear layer with adapters. It takes over the activation, which must follow the update."""

    def __init__(self, base: Any, options: LoraOptions) -> None:
        super().__init__(base, base.in_features, base.parts, base.shard, options)
        self._activation, self._gated = base.activation, base.gated
        base.activation, base.gated = "identity", False

    def forward(self, x: Tensor, into: None = None) -> Tensor:
        return activated(super().forward(x), self._activation, self._gated)


class LoraEmbedding(LoraLayer):
    """A token embedding with adapters."""

    takes_token_ids = True

    def lookup(self, ids: Tensor) -> Tensor:
        out = self.base.lookup(ids)
        low = lora.lora_lookup(ids, self._bank, self.segments)
        lora.lora_expand(out, low, self._bank, self.segments)
        return out

    def _local_pair(self, pair: Pair, shard: ShardSpec) -> tuple[Any, Any]:
        return pair.a, pair.b * self.base.scale
