"""A transformer block's two branches, and the ways of wiring them to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from octavo import ops
from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.layers.rotary import Rotary
from octavo.models.architecture import Architecture, Names

Stream = tuple[Tensor, Tensor | None]
"""The residual stream, and a branch not yet added to it: the next norm adds that as it reads."""


@dataclass(frozen=True)
class BlockBuilder:
    """Where in a model a block stands. It makes layers under that block's name."""

    architecture: Architecture
    names: Names
    layer: int
    window: int
    rotary: Rotary | None

    @property
    def prefix(self) -> str:
        return f"{self.names.base}{self.names.block}.{self.layer}."

    def norm(self, name: str, width: int | None = None) -> Norm:
        a = self.architecture
        return Norm(self.prefix + name, width or a.hidden_size, a.norm)

    def linear(
        self, modules: str | tuple[str, ...], inputs: int, *outputs: int, **options: Any
    ) -> Linear:
        """One layer for several `outputs`, which the checkpoint stores apart or as one module."""
        modules = (modules,) if isinstance(modules, str) else modules
        sizes = outputs if len(modules) == len(outputs) else [sum(outputs)]
        parts = {self.prefix + module: size for module, size in zip(modules, sizes, strict=True)}
        names = self.names
        return Linear(
            inputs, parts, transposed=names.transposed, unbiased=names.unbiased, **options
        )


class Attention(nn.Module):
    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        query, key = a.heads * a.head_size, a.kv_heads * a.head_size
        scale = a.head_size**-0.5 if a.attention_scale is None else a.attention_scale
        self.qkv = builder.linear(names.qkv, a.hidden_size, query, key, key, bias=a.qkv_bias)
        self.paged = PagedAttention(
            a.heads,
            a.kv_heads,
            a.head_size,
            scale=scale(builder.layer) if callable(scale) else scale,
            rotary=builder.rotary,
            causal=a.causal,
            window=builder.window,
            soft_cap=a.attention_cap,
            alibi_slopes=a.alibi_slopes,
            head_norms=tuple(
                builder.norm(n, a.head_size) for n in names.head_norms if a.head_norms
            ),
            interleaved=names.interleaved_qkv,
            name=(builder.prefix + names.qkv[0]).rpartition(".")[0],
        )
        self.out = builder.linear(
            names.attention_out, query, a.hidden_size, bias=a.attention_out_bias
        )

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        return self.out(self.paged(self.qkv(x), batch))


class MLP(nn.Module):
    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        halves = [a.intermediate_size] * (2 if a.gated else 1)
        self.up = builder.linear(
            names.up,
            a.hidden_size,
            *halves,
            bias=a.mlp_bias,
            activation=a.activation,
            gated=a.gated,
        )
        self.down = builder.linear(names.down, a.intermediate_size, a.hidden_size, bias=a.mlp_bias)

    def forward(self, x: ops.Rows) -> Tensor:
        return self.down(self.up(x, self.down.inputs))


MakeMLP = Callable[[BlockBuilder], nn.Module]
"""Makes a block's second branch, a module from `[tokens, hidden_size]` to the same."""


class Block(nn.Module):
    """Attention, then the MLP, each behind a norm."""

    def __init__(
        self,
        builder: BlockBuilder,
        mlp: MakeMLP,
        attention: Callable[[BlockBuilder], Any] = Attention,
    ) -> None:
        super().__init__()
        self.attention_norm = builder.norm(builder.names.attention_norm)
        self.attention = attention(builder)
        self.mlp_norm: Any = (
            builder.norm(builder.names.mlp_norm) if builder.names.mlp_norm else None
        )
        self.mlp = mlp(builder)

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        return residual, self.feed_forward(residual, self.attend(residual, branch, batch))

    def attend(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Tensor:
        x = self.attention_norm(residual, branch, self.attention.qkv.inputs)
        return self.attention(x, batch)

    def feed_forward(self, residual: Tensor, branch: Tensor) -> Tensor:
        into = self.mlp.up.inputs if isinstance(self.mlp, MLP) else None
        return self.mlp(self.mlp_norm(residual, branch, into))


class ParallelBlock(Block):
    """Both branches read the block's input."""

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.attention_norm(residual, branch)
        branch = self.mlp(self.mlp_norm(residual) if self.mlp_norm else x)
        ops.copy(branch, self.attention(x, batch), accumulate=True)
        return residual, branch


class PostNormBlock(Block):
    """The original order: each norm follows its branch, and replaces the residual stream."""

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.attention_norm(residual, self.attention(residual, batch))
        return self.mlp_norm(x, self.mlp(x)), None
