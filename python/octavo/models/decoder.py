"""The stack of blocks that a family describes with an `Architecture` and its `Names`."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.embedding import Embedding, Positions
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.builder import block_builders
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import Block, MakeBlock, MakeMixer, MakeMLP, RunBlock, Stream
from octavo.models.config.pooling import DenseSpec
from octavo.models.model import Model
from octavo.weights.repository import LoadError


class Decoder(Model):
    """A transformer: token embedding, blocks, final norm and head.

    `block` wires each layer, and `mixer` and `mlp` make its two branches. `embedding_width` is the
    width of the token embedding and the head's input, if that is not the blocks' width.
    """

    last_stage_modules: tuple[str, ...] = ("norm", "head", "pooler")
    """The modules after the blocks. A pipeline's first stage gets all others outside the blocks."""
    first_stage_blocks = 0
    """How many blocks need those others, and so must be in the first stage too."""
    own_head: Callable[[Any], Any] | None = None
    """Given the decoder, makes the `DraftHead` that its checkpoints may hold for "mtp"."""

    def __init__(
        self,
        a: Architecture,
        names: Names,
        *,
        block: MakeBlock = Block,
        mixer: MakeMixer = Attention,
        mlp: MakeMLP = MLP,
        embedding_width: int | None = None,
    ) -> None:
        super().__init__()
        self.architecture = a
        self.names = names
        self.vocab_size = a.vocab_size
        self.max_length = a.max_length
        self.hidden_size = width = embedding_width or a.hidden_size
        self.stream_width = a.hidden_size
        """The width of what `embed` returns, and of what passes between a pipeline's stages."""
        self.base_prefix = names.base
        self.respelled = names.respelled
        tied_copy = rf"|^{re.escape(names.head)}\.weight$" if a.tied_head else ""
        self.ignored_tensors = re.compile(names.ignored + tied_copy)

        base = names.base
        self.embedding = Embedding(base + names.embedding, a.vocab_size, width, a.embedding_scale)
        if a.embedding_norm:
            self.embedding.norm = Norm("", width, a.embedding_norm)
        self.positions: Positions | None = None
        if a.learned_positions:
            self.positions = Positions(
                base + names.positions, a.learned_positions, a.hidden_size, a.position_offset
            )
        self.blocks = nn.ModuleList(block(each, mixer, mlp) for each in block_builders(a, names))
        last = Norm(base + names.final_norm, a.hidden_size, a.final_norm or a.norm)
        self.norm = last if names.final_norm else None
        if a.tied_head:
            self.head: Linear = self.embedding
            self.tied = f"{base}{names.embedding}.weight", f"{names.head}.weight"
        else:
            self.head = Linear(width, {names.head: a.vocab_size}, bias=a.head_bias)
        self.head.role = "head"

    def forward(self, batch: Batch) -> Tensor:
        return self.finish(*self.run_blocks(self.embed(batch), batch))

    def embed(self, batch: Batch) -> Tensor:
        """The first block's input."""
        return self.add_positions(self.embedding.lookup(batch.token_ids), batch)

    def add_positions(self, x: Tensor, batch: Batch) -> Tensor:
        if self.positions:
            self.positions.add_to(x, batch.positions)
        return x

    def run_blocks(self, residual: Tensor, batch: Batch) -> Stream:
        return self.run_through(self.blocks, residual, batch)

    def run_through(self, blocks: Iterable[RunBlock], residual: Tensor, batch: Batch) -> Stream:
        """Run some consecutive blocks."""
        branch = None
        for block in blocks:
            residual, branch = block(residual, branch, batch)
        return residual, branch

    def finish(self, residual: Tensor, branch: Tensor | None) -> Tensor:
        """The final hidden states, from the last block's output."""
        if self.norm:
            return self.norm(residual, branch)
        if branch is not None:
            ops.copy(residual, branch, accumulate=True)
        return residual

    def logits(self, hidden: Tensor) -> Tensor:
        divisor, cap = self.architecture.logit_divisor, self.architecture.logit_cap
        logits = self.head(hidden).float()
        if cap:  # Not torch's tanh, whose last bit depends on where in the batch an element lies.
            return ops.activate(logits.div_(divisor * cap), "tanh").mul_(cap)
        return logits if divisor == 1 else logits.div_(divisor)

    def drop_head(self) -> None:
        del self.head
        self.ignored_tensors = re.compile(rf"{self.names.ignored}|^{re.escape(self.names.head)}\.")

    def classifier_head(self, labels: int) -> tuple[DenseSpec, ...]:
        """The head of the family's `ForSequenceClassification` model in transformers."""
        return (DenseSpec(name="score", outputs=labels, bias=False),)

    def token_head(self, tokens: tuple[int, ...]) -> tuple[DenseSpec, ...]:
        """A head that gives only these tokens' logits."""
        a = self.architecture
        if not self.causal or a.head_bias or a.logit_cap or a.logit_divisor != 1:
            raise LoadError("scoring by tokens needs a decoder whose logits are a plain product")
        if not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            raise LoadError(f"the model scores by the tokens {tokens}, which it lacks; mend that")
        (name,) = self.head.names
        return (DenseSpec(name=name, outputs=self.vocab_size, bias=False, rows=tokens),)


def native_decoder(model: Model, option: str) -> Decoder:
    """The model as a `Decoder`. Raises if it is none, naming the `option` that needs one."""
    if not isinstance(model, Decoder):
        raise LoadError(
            f"{option} needs one of Octavo's own decoder-only or encoder-only families, which "
            f"docs/reference/models.md lists; leave it out"
        )
    return model
