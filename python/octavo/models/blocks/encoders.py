"""The blocks of an encoder: a vision tower, or the first half of an encoder-decoder.

An encoder runs on one input at a time, outside the step's graph. So it may use any torch op, and
its output cannot depend on the batch.
"""

from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from octavo import ops
from octavo.core.system.progress import note_progress
from octavo.layers.norm import Norm, layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.branch import Mixer
from octavo.models.blocks.builder import BlockBuilder, block_builders
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import Block, MakeBlock, MakeMixer, MakeMLP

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


class Layout(NamedTuple):
    """Where the tokens of one input lie. An encoder's blocks get it in place of a `Batch`."""

    cos_sin: Tensor | None = None
    """Each token's rotary cosines and then its sines, in float32."""
    windows: Sequence[tuple[int, int]] = ()
    """If tokens see only their own window: for each run of equal ones, their count and length."""
    interleaved: bool = False
    """Whether rotary pairs neighbouring channels."""


class FullAttention(Mixer):
    """Bidirectional attention within one input, which keeps no cache."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        width, self.heads = a.hidden_size, a.heads
        self.qkv = builder.linear(names.qkv, width, width, width, width, bias=a.qkv_bias)
        self.out = builder.linear(names.attention_out, width, width, bias=a.attention_out_bias)

    @property
    def input_format(self) -> ops.InputFormat | None:
        return self.qkv.inputs

    def forward(self, x: ops.Rows, batch: Any) -> Tensor:
        query, key, value = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        return self.out(attend(query, key, value, batch, query.shape[2] ** -0.5))


class EncoderStack(nn.Module):
    """An encoder's blocks, from embeddings to states. The input is overwritten."""

    def __init__(
        self,
        a: Architecture,
        names: Names,
        block: MakeBlock = Block,
        mlp: MakeMLP = MLP,
        mixer: MakeMixer = FullAttention,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(block(each, mixer, mlp) for each in block_builders(a, names))
        final = names.final_norm
        self.norm = Norm(names.base + final, a.hidden_size, a.norm) if final else None

    def forward(self, residual: Tensor, layout: Layout | None = None) -> Tensor:
        (states,) = self.tapped(residual, [layout or Layout()] * len(self.blocks))
        return states

    def tapped(
        self, residual: Tensor, layouts: Sequence[Layout], taps: Container[int] = ()
    ) -> Iterator[Tensor]:
        """The states after each block in `taps`, then the final ones. Each block has a layout."""
        branch = None
        for layer, (block, layout) in enumerate(zip(self.blocks, layouts, strict=True)):
            residual, branch = block(residual, branch, layout)
            note_progress()  # On a CPU, a large image takes minutes.
            if layer in taps:
                yield residual + branch
        if self.norm:
            yield self.norm(residual, branch)
        else:
            yield residual if branch is None else residual.add_(branch)


def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float) -> Tensor:
    """Bidirectional attention, from `[tokens, heads, head_size]` to `[tokens, heads * head_size]`.

    Rotary may change `query` and `key` in place.
    """
    size = query.shape[2]
    if size % _ALIGNMENT:
        query, key, value = (pad(each, (0, -size % _ALIGNMENT)) for each in (query, key, value))
    if layout.cos_sin is not None:
        rows = torch.arange(len(query), dtype=torch.int32, device=query.device)
        ops.rotate_and_cache(
            query, key, positions=rows, cos_sin=layout.cos_sin, interleaved=layout.interleaved
        )
    run = _attend_in_torch if ops.is_gpu(query.device) else _attend_natively
    return run(query, key, value, layout.windows or [(1, len(query))], scale)[..., :size].flatten(1)


def _attend_in_torch(
    query: Tensor, key: Tensor, value: Tensor, windows: Sequence[tuple[int, int]], scale: float
) -> Tensor:
    runs = (
        each.split([count * length for count, length in windows]) for each in (query, key, value)
    )
    outputs = []
    for shape, *parts in zip(windows, *runs, strict=True):
        q, k, v = (each.unflatten(0, shape).transpose(1, 2) for each in parts)
        out = scaled_dot_product_attention(q, k, v, scale=scale)
        outputs.append(out.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)


def _attend_natively(
    query: Tensor, key: Tensor, value: Tensor, windows: Sequence[tuple[int, int]], scale: float
) -> Tensor:
    """Run our kernel on a temporary cache. Unlike torch's, it sums alike on any thread count."""
    lengths = torch.tensor([length for count, length in windows for _ in range(count)])
    starts, pages = pad(lengths.cumsum(0), (1, 0)), -(-int(lengths.max()) // _ALIGNMENT)
    table = torch.arange(len(lengths) * pages).view(-1, pages)
    slots = torch.arange(len(key)) + (table[:, 0] * _ALIGNMENT - starts[:-1]).repeat_interleave(
        lengths
    )
    cache = ops.KVCache.allocate(table.numel(), key.shape[1], _ALIGNMENT, key.shape[2], key.dtype)
    ops.rotate_and_cache(None, key, value, cache=cache, slots=slots.int())
    sequences = table.int(), starts.int(), lengths.int()
    return ops.attention(query, cache, *sequences, scale=scale, causal=False)
