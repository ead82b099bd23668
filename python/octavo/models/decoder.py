"""The pre-norm decoder, which a family describes with an `Architecture` and its `Names`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from octavo import ops
from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.layers.embedding import Embedding
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec
from octavo.layers.rotary import Rotary, RotarySpec
from octavo.models.model import Model, resolve_length


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    max_positions: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm: NormSpec
    activation: ops.Activation
    gated: bool
    tied_head: bool
    rotary: RotarySpec | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_scale: Callable[[int], float] | None = None
    """By layer. Default: 1 / sqrt(head_size)."""


@dataclass(frozen=True, kw_only=True)
class Names:
    """A checkpoint's modules. Those of a block follow `block` and the layer's number."""

    base: str = "model."
    embedding: str = "embed_tokens"
    positions: str | None = None
    """A table of learned positions."""
    block: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    final_norm: str = "norm"
    head: str = "lm_head"
    """The one name that does not follow `base`."""
    transposed: bool = False
    ignored: str = r"\.inv_freq$"


class Block(nn.Module):
    def __init__(self, a: Architecture, names: Names, layer: int, rotary: Rotary | None) -> None:
        super().__init__()
        prefix = f"{names.base}{names.block}.{layer}."

        def parts(modules: tuple[str, ...], *sizes: int) -> dict[str, int]:
            stored = sizes if len(modules) == len(sizes) else [sum(sizes)]
            return {prefix + module: size for module, size in zip(modules, stored, strict=True)}

        attention = partial(Linear, bias=a.attention_bias, transposed=names.transposed)
        query, key = a.heads * a.head_size, a.kv_heads * a.head_size
        scale = a.attention_scale(layer) if a.attention_scale else a.head_size**-0.5
        self.attention_norm = Norm(prefix + names.attention_norm, a.hidden_size, a.norm)
        self.qkv = attention(a.hidden_size, parts(names.qkv, query, key, key))
        self.attention = PagedAttention(
            a.heads, a.kv_heads, a.head_size, scale=scale, rotary=rotary
        )
        self.attention_out = attention(query, {prefix + names.attention_out: a.hidden_size})

        mlp = partial(Linear, bias=a.mlp_bias, transposed=names.transposed)
        up = parts(names.up, *[a.intermediate_size] * (2 if a.gated else 1))
        self.mlp_norm = Norm(prefix + names.mlp_norm, a.hidden_size, a.norm)
        self.up = mlp(a.hidden_size, up, activation=a.activation, gated=a.gated)
        self.down = mlp(a.intermediate_size, {prefix + names.down: a.hidden_size})

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Tensor:
        """Return the last branch unadded: the next norm adds it to the residual as it reads."""
        x = self.attention_norm(residual, branch)
        branch = self.attention_out(self.attention(self.qkv(x), batch))
        return self.down(self.up(self.mlp_norm(residual, branch)))


class Decoder(Model):
    def __init__(self, a: Architecture, names: Names, max_length: int | None) -> None:
        super().__init__()
        self.vocab_size = a.vocab_size
        self.max_length = resolve_length(a.max_positions, max_length)
        self.base_prefix = names.base
        tied_copy = rf"|^{re.escape(names.head)}\.weight$" if a.tied_head else ""
        self.ignored_tensors = re.compile(names.ignored + tied_copy)

        self.embedding = Embedding(names.base + names.embedding, a.vocab_size, a.hidden_size)
        self.positions = None
        if names.positions:
            self.positions = Embedding(names.base + names.positions, a.max_positions, a.hidden_size)
        rotary = Rotary(a.rotary, self.max_length) if a.rotary else None
        self.blocks = nn.ModuleList(Block(a, names, layer, rotary) for layer in range(a.layers))
        self.norm = Norm(names.base + names.final_norm, a.hidden_size, a.norm)
        self.head = (
            self.embedding if a.tied_head else Linear(a.hidden_size, {names.head: a.vocab_size})
        )

    def forward(self, batch: Batch) -> Tensor:
        residual, branch = self.embedding.lookup(batch.token_ids), None
        if self.positions:
            self.positions.add_to(residual, batch.positions)
        for block in self.blocks:
            branch = block(residual, branch, batch)
        return self.norm(residual, branch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden).float()
