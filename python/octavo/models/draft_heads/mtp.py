"""A checkpoint's own multi-token-prediction (MTP) head."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo.layers.base import Batch
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.layers.rotary import make_rotary
from octavo.layers.splice import Splice
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.transformer import Block
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.base import DraftHead, side_by_side
from octavo.models.draft_heads.taps import FinalStates, Taps
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.repository import LoadError, Repository

MakeHeadBlock = Callable[[BlockBuilder], nn.Module]


@dataclass(frozen=True, kw_only=True)
class MtpNames:
    """The names of a head's modules, after the family's respelling. The defaults are Qwen's."""

    base: str = "mtp."
    """Stands for `Names.base` in the names of the head's blocks."""
    first_block: int = 0
    prefix: str = "mtp."
    """What the names below are relative to."""
    embedding_norm: str = "pre_fc_norm_embedding"
    hidden_norm: str = "pre_fc_norm_hidden"
    projection: str = "fc"
    final_norm: str = "norm"


def past_the_last(target: Decoder) -> MtpNames:
    """DeepSeek's and GLM's names: the head is stored as one more of the model's blocks."""
    base, layer = target.names.base, target.architecture.layers
    return MtpNames(
        base=base,
        first_block=layer,
        prefix=f"{base}{target.names.block}.{layer}.",
        embedding_norm="enorm",
        hidden_norm="hnorm",
        projection="eh_proj",
        final_norm="shared_head.norm",
    )


class OwnHead(DraftHead):
    """A head that is stored with its target, and is made of the same kinds of block.

    Of a checkpoint with several, the first drafts at every depth.
    """

    def __init__(
        self, target: Decoder, taps: Taps, names: MtpNames, blocks: Sequence[MakeHeadBlock]
    ) -> None:
        super().__init__(target, taps, state_width=taps.width)
        self.names = names
        self.quantization = target.quantization
        self.base_prefix, self.respelled = target.base_prefix, target.respelled
        a, inside = target.architecture, replace(target.names, base=names.base)
        rotary = make_rotary(a.rotary, a.max_length) if a.rotary else None
        builders = [
            BlockBuilder(a, inside, names.first_block + i, rotary=rotary)
            for i in range(len(blocks))
        ]
        self.blocks = nn.ModuleList(make(b) for make, b in zip(blocks, builders, strict=True))
        # Its blocks may hold copies of the target's embedding and output head.
        own = "|".join(re.escape(builder.prefix) for builder in builders)
        self.ignored_tensors = re.compile(rf"^(?!{own})|\.(inv_freq$|embed_tokens\.|head\.)")
        if splice := getattr(target, "splice", None):
            self.splice = Splice(splice.depth)

    def norm(self, name: str, width: int | None = None) -> Norm:
        a = self.architecture
        return Norm(self.names.prefix + name, width or a.hidden_size, a.norm)

    def linear(self, name: str, inputs: int) -> Linear:
        return Linear(inputs, {self.names.prefix + name: self.architecture.hidden_size})

    def open_checkpoint(
        self, repository: Repository, dtype: torch.dtype, device: torch.device
    ) -> Checkpoint:
        checkpoint = super().open_checkpoint(repository, dtype, device)
        probe = f"{self.names.prefix}{self.names.hidden_norm}.weight"
        if not (checkpoint.is_dummy or checkpoint.has(probe)):
            raise LoadError(
                f'"method": "mtp" needs a multi-token-prediction head, and {repository} has no '
                f"{probe}. Converted and fine-tuned checkpoints often leave the head out; name one "
                f'that has it as "model" in speculative_config, or use another method.'
            )
        return checkpoint


class MtpHead(OwnHead):
    """The usual head: it projects the normed embedding and hidden state to one, and runs `blocks`.

    Its states, like the target's that it starts from, are those after the final norm. By default it
    is stored `past_the_last` block.
    """

    def __init__(
        self, target: Decoder, blocks: Sequence[MakeHeadBlock], names: MtpNames | None = None
    ) -> None:
        names = names or past_the_last(target)
        super().__init__(target, FinalStates(target), names, blocks)
        self.embedding_norm = self.norm(names.embedding_norm)
        self.hidden_norm = self.norm(names.hidden_norm)
        self.projection = self.linear(names.projection, 2 * self.hidden_size)
        self.final_norm = self.norm(names.final_norm)

    def advance(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        joined = side_by_side(self.embedding_norm(embeddings), self.hidden_norm(state))
        residual, branch = self.projection(joined), None
        for block in self.blocks:
            residual, branch = block(residual, branch, batch)
        return self.final_norm(residual, branch)


def with_head_past_the_last(model: Decoder, config: HFConfig, **branches: Any) -> Decoder:
    """Declare DeepSeek's kind of head, if the config has one: a `Block` of these `branches`."""
    if getattr(config, "num_nextn_predict_layers", 0):
        model.own_head = partial(MtpHead, blocks=[partial(Block, **branches)])
    return model
