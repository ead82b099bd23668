"""Qwen4's multi-token-prediction head, which works on all the residual streams."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.models.blocks.gated_streams import StreamReader, StreamSpec
from octavo.models.draft_heads.base import side_by_side
from octavo.models.draft_heads.mtp import MakeHeadBlock, MtpNames, OwnHead
from octavo.models.draft_heads.taps import FinalStreams
from octavo.models.multi_stream import MultiStreamDecoder


class Qwen4Head(OwnHead):
    """A head whose state is the streams. Each is projected alike, and gains the embedding.

    One norm spans all the streams, as in vLLM. transformers normalises each by itself.
    """

    def __init__(self, target: MultiStreamDecoder, block: MakeHeadBlock, spec: StreamSpec) -> None:
        super().__init__(target, FinalStreams(target), names := MtpNames(), [block])
        self.embedding_norm = self.norm(names.embedding_norm)
        self.hidden_norm = self.norm(names.hidden_norm, self.state_width)
        self.embedding_projection = self.linear("fc_embedding", self.hidden_size)
        self.hidden_projection = self.linear("fc_hidden", self.hidden_size)
        self.collapse = StreamReader(
            f"{names.prefix}hyper_connection_mixer", self.architecture, spec
        )

    def advance(self, state: Tensor, embeddings: Tensor, batch: Batch) -> Tensor:
        added = self.embedding_projection(self.embedding_norm(embeddings))
        normed = self.hidden_norm(state).split(self.hidden_size, dim=1)
        projected = [self.hidden_projection(stream) for stream in normed]
        for stream in projected:
            ops.copy(stream, added, accumulate=True)
        streams, pending = self.blocks[0](side_by_side(*projected), None, batch)
        pending.write_to(streams)
        return streams

    def logits(self, state: Tensor) -> Tensor:
        return super().logits(self.collapse(state))
