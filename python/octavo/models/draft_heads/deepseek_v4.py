"""DeepSeek-V4's multi-token-prediction head, whose state is all of the residual streams."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.hyper_connection import HyperHead, HyperSpec
from octavo.models.draft_heads.mtp import MakeHeadBlock, MtpNames, OwnHead
from octavo.models.draft_heads.taps import FinalStreams
from octavo.models.multi_stream import MultiStreamDecoder, repeat_streams

_NAMES = MtpNames(prefix="mtp.layers.0.", embedding_norm="enorm", hidden_norm="hnorm")


class StreamsHead(OwnHead):
    """Projects each normed stream, adds the projected embedding to all, and runs one `block`."""

    def __init__(self, target: MultiStreamDecoder, block: MakeHeadBlock, spec: HyperSpec) -> None:
        super().__init__(target, FinalStreams(target), _NAMES, [block])
        self.streams = spec.streams
        self.embedding_norm = self.norm(_NAMES.embedding_norm)
        self.embedding_projection = self.linear("e_proj", self.hidden_size)
        self.hidden_norm = self.norm(_NAMES.hidden_norm)
        self.hidden_projection = self.linear("h_proj", self.hidden_size)
        self.collapse = HyperHead(f"{_NAMES.prefix}hc_head_", self.hidden_size, spec)
        self.final_norm = self.norm(_NAMES.final_norm)

    def advance(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        projected = self.embedding_projection(self.embedding_norm(embeddings))
        streams = repeat_streams(projected, self.streams)
        # One at a time, since a recorded op has a row for each token.
        for new, old in zip(*(x.chunk(self.streams, 1) for x in (streams, state)), strict=True):
            ops.copy(new, self.hidden_projection(self.hidden_norm(old)), accumulate=True)
        streams, pending = self.blocks[0](streams, None, batch)
        pending.write_to(streams)
        return streams

    def logits(self, state: Tensor) -> Tensor:
        return super().logits(self.final_norm(self.collapse(state)))
