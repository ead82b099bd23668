"""Transformer blocks: the ways of wiring a token mixer and an MLP to the residual stream."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.norm import NormSpec
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.branch import Branch, Mixer
from octavo.models.blocks.builder import BlockBuilder

Stream = tuple[Tensor, Tensor | None]
"""The residual stream, and a branch's output that the next norm adds to it as it reads."""

MakeMixer = Callable[[BlockBuilder], Mixer]
"""Makes a block's token mixer: a class, or a function that chooses by `builder.layer`."""

MakeMLP = Callable[[BlockBuilder], nn.Module]
"""Likewise for its MLP. A module that is not a `Branch` stays whole on every rank."""

RunBlock = Callable[..., Stream]
"""A block, or a method of one that takes the same arguments."""

MakeBlock = Callable[[BlockBuilder, MakeMixer, MakeMLP], nn.Module]
"""Makes a block, whose `forward` is like `Block`'s."""


class Block(nn.Module):
    """The pre-norm block: the token mixer, then the MLP, each after a norm."""

    def __init__(self, builder: BlockBuilder, mixer: MakeMixer, mlp: MakeMLP) -> None:
        super().__init__()
        names = builder.names
        self.mixer_norm = builder.norm(names.attention_norm)
        self.mixer = mixer(builder)
        self.mlp_norm: Any = builder.norm(names.mlp_norm) if names.mlp_norm else None
        self.mlp = mlp(builder)

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        return residual, self.feed_forward(residual, self.mix(residual, branch, batch))

    def mix(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Tensor:
        return self.mixer(self.mixer_norm(residual, branch, self.mixer.input_format), batch)

    def feed_forward(self, residual: Tensor, branch: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm(residual, branch, self._mlp_inputs))

    @property
    def _mlp_inputs(self) -> ops.InputFormat | None:
        return self.mlp.input_format if isinstance(self.mlp, Branch) else None


class SandwichBlock(Block):
    """A block with a norm both before and after each branch. `after` is for those that follow."""

    def __init__(
        self, builder: BlockBuilder, mixer: MakeMixer, mlp: MakeMLP, after: NormSpec | None = None
    ) -> None:
        super().__init__(builder, mixer, mlp)
        builder = builder.with_architecture(norm=after) if after else builder
        self.after_mixer = builder.norm("post_attention_layernorm")
        self.after_mlp = builder.norm("post_feedforward_layernorm")

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        branch = self.feed_forward(residual, self.mix(residual, branch, batch))
        return residual, self.after_mlp(branch)

    def feed_forward(self, residual: Tensor, branch: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm.around(self.after_mixer, residual, branch, self._mlp_inputs))


class TailBlock(Block):
    """A block with attention, in which a token whose logits are not wanted may stop early.

    The runner lets it, if this is the model's last block that has a cache.
    """

    def write_cache(
        self, residual: Tensor, branch: Tensor | None, batch: Batch, *_: Tensor
    ) -> Stream:
        """Only cache the tokens' keys and values, and return the stream as it came in."""
        mixer = self.mixer
        assert isinstance(mixer, Attention)
        x = self.mixer_norm(residual, branch, mixer.input_format)
        mixer.paged.write_cache(mixer.qkv(x), batch)
        return residual, None


class ParallelBlock(Block):
    """A block whose mixer and MLP both read its input."""

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.mixer_norm(residual, branch)
        branch = self.mlp(self.mlp_norm(residual) if self.mlp_norm else x)
        ops.copy(branch, self.mixer(x, batch), accumulate=True)
        return residual, branch


class PostNormBlock(Block):
    """The original block: each norm follows its branch, and replaces the residual stream."""

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.mixer_norm(residual, self.mixer(residual, batch))
        return self.mlp_norm(x, self.mlp(x)), None
