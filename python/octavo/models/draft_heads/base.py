"""What the runner needs from a draft head."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.splice import Splice
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.taps import Taps
from octavo.models.model import Model
from octavo.ops.rowwise import new_rows


class Borrowed(NamedTuple):
    """Modules of the target that a head uses. In a tuple, they are not the head's to load."""

    embedding: Any
    head: Any


class DraftHead(Model):
    """A small model that takes a state and the token after it, and gives the next state.

    The first state of a position comes from the target's hidden states there, and its logits are
    for the token after next. So a head's row for position `p` takes the token at `p + 1`.

    Build it after the target is sharded, and before the target takes adapters.
    """

    blocks: nn.ModuleList
    """Split over tensor-parallel ranks as a decoder's are, if the head is `sharded`."""
    sharded = True
    borrows_head = True
    """Whether its logits come from the target's output head."""
    has_cache = True
    """If not, it attends to the target's cache, and so to verified tokens alone."""
    splice: Splice | None
    """Puts images in place of their tokens, for a head that was trained to see them."""

    def __init__(self, target: Decoder, taps: Taps, state_width: int) -> None:
        super().__init__()
        self.architecture = target.architecture
        self.vocab_size, self.max_length = target.vocab_size, target.max_length
        self.hidden_size = target.hidden_size
        self.borrowed = Borrowed(target.embedding, target.head)
        self.taps, self.state_width = taps, state_width
        self.splice = None

    def forward(self, batch: Batch) -> Tensor:
        """The state after each token of the step that the target has just computed."""
        embeddings = self.embed(batch.token_ids)
        if self.splice:
            self.splice(embeddings)
        tapped = self.taps.values[: len(embeddings)]
        return self.advance(self.first_state(tapped), embeddings, batch)

    def embed(self, ids: Tensor) -> Tensor:
        return self.borrowed.embedding.lookup(ids)

    def first_state(self, tapped: Tensor) -> Tensor:
        return tapped

    def advance(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        """The next state. It may overwrite `state`."""
        raise NotImplementedError

    def logits(self, state: Tensor) -> Tensor:
        """Float32 logits over the target's vocabulary; -inf for a token that is never drafted."""
        return self.borrowed.head(state).float()


def side_by_side(*parts: Tensor) -> Tensor:
    """`torch.cat(parts, 1)`, in a form that a graph can record."""
    widths = [part.shape[1] for part in parts]
    joined = new_rows(parts[0], sum(widths))
    for columns, part in zip(joined.split(widths, dim=1), parts, strict=True):
        ops.copy(columns, part)
    return joined
