"""The blocks of an encoder: a vision tower, or the first half of an encoder-decoder.

An encoder runs on one input at a time, outside the step's graph. So it may use any torch op, and
its output cannot depend on the batch.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.norm import Norm, layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.branch import Mixer
from octavo.models.blocks.builder import BlockBuilder, block_builders
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import Block, MakeMLP

_ALIGNMENT = 16  # The attention kernel takes page and head sizes in multiples of this.


def like_original_transformer(
    *, hidden_size: int, heads: int, eps: float, vocab_size: int = 0, **overrides: Any
) -> Architecture:
    """An architecture with LayerNorm, an ungated MLP, all biases, and multi-head attention."""
    settings: dict[str, Any] = biases(attention=True, mlp=True) | overrides
    return Architecture(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=heads,
        head_size=hidden_size // heads,
        tied_head=True,
        norm=layer_norm(eps),
        **settings,
    )


class FullAttention(Mixer):
    """Bidirectional attention within one input, which keeps no cache."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        width, names = builder.architecture.hidden_size, builder.names
        self.heads = builder.architecture.heads
        self.qkv = builder.linear(names.qkv, width, width, width, width, bias=True)
        self.out = builder.linear(names.attention_out, width, width, bias=True)

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.qkv.inputs

    def forward(self, x: ops.Rows, batch: Batch | None) -> Tensor:
        heads = self.qkv(x).unflatten(1, (3, self.heads, -1))
        attend = _attend_in_torch if ops.is_gpu(heads.device) else _attend_natively
        return self.out(attend(heads).flatten(1))


class EncoderStack(nn.Module):
    """An encoder's blocks, from embeddings to states. The input is overwritten."""

    def __init__(
        self, a: Architecture, names: Names, block: type[Block] = Block, mlp: MakeMLP = MLP
    ) -> None:
        super().__init__()
        builders = block_builders(a, names)
        self.blocks = nn.ModuleList(block(builder, FullAttention, mlp) for builder in builders)
        final = names.final_norm
        self.norm = Norm(names.base + final, a.hidden_size, a.norm) if final else None

    def forward(self, residual: Tensor) -> Tensor:
        branch = None
        for block in self.blocks:
            residual, branch = block(residual, branch, None)
        if self.norm:
            return self.norm(residual, branch)
        return residual if branch is None else residual.add_(branch)


def _attend_in_torch(heads: Tensor) -> Tensor:
    query, key, value = heads[None].permute(2, 0, 3, 1, 4)
    return scaled_dot_product_attention(query, key, value)[0].transpose(0, 1)


def _attend_natively(heads: Tensor) -> Tensor:
    """Run our kernel on a temporary cache. Unlike torch's, it sums alike on any thread count."""
    length, _, count, size = heads.shape
    if size % _ALIGNMENT:
        heads = pad(heads, (0, -size % _ALIGNMENT))
    query, key, value = heads.unbind(1)
    pages, slots = -(-length // _ALIGNMENT), torch.arange(length, dtype=torch.int32)
    cache = ops.KVCache.allocate(pages, count, _ALIGNMENT, key.shape[2], heads.dtype)
    ops.rotate_and_cache(None, key, value, cache=cache, slots=slots)
    starts = torch.tensor([0, length], dtype=torch.int32)
    sequence = slots[None, :pages], starts, starts[1:]
    return ops.attention(query, cache, *sequence, scale=size**-0.5, causal=False)[..., :size]
