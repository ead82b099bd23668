"""A block on several residual streams, which each branch reads and writes through gates."""

from dataclasses import dataclass

from torch import Tensor, nn

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.gated_streams import GatedWrite, StreamNorm
from octavo.layers.linear import Linear
from octavo.models.architecture import Architecture
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.ngrams import NgramEmbedding, NgramInjection, NgramSpec
from octavo.models.blocks.transformer import MakeMixer, MakeMLP


@dataclass(frozen=True)
class StreamSpec:
    """The sizes of gated residual streams."""

    streams: int
    rank: int
    """Of the projection that gives a gate for each channel of each stream."""
    ngrams: NgramSpec | None = None


class StreamReader(nn.Module):
    """A gated mean of the normalised streams: a branch's input, or the model's final state.

    That mean, and both projections of the streams, are divided by the number of streams. So the
    norm's weight is, once. The projections steer all else, and are never quantised at load.
    """

    def __init__(self, name: str, a: Architecture, spec: StreamSpec, writes: bool = False) -> None:
        super().__init__()
        width, self._rank = spec.streams * a.hidden_size, spec.rank
        parts = {f"{name}.input_mix_weight_down": spec.rank}
        parts |= {f"{name}.block_inject_weight": spec.streams} if writes else {}
        self.norm = StreamNorm(
            f"{name}.hc_norm", spec.streams, a.hidden_size, a.norm, 1 / spec.streams
        )
        self.down = Linear(width, parts, role="exact")
        self.up = Linear(spec.rank, {f"{name}.input_mix_weight_up": width}, role="exact")

    def forward(self, streams: Tensor) -> Tensor:
        return self.read(streams, None)[0]

    def read(self, streams: Tensor, pending: GatedWrite | None) -> tuple[Tensor, Tensor]:
        """Make the pending write. Returns the mean, and the gates of the next write."""
        normed = self.norm(streams, pending)
        low, write_gates = self.down(normed.flatten(1)).tensor_split([self._rank], dim=1)
        gates = self.up(ops.activate(low, "silu"))
        return ops.gated_sum(normed, gates.unflatten(1, normed.shape[1:])), write_gates


class GatedStreamBlock(nn.Module):
    """The token mixer and then the MLP, after the embeddings of n-grams if the block has any."""

    def __init__(
        self, builder: BlockBuilder, mixer: MakeMixer, mlp: MakeMLP, spec: StreamSpec
    ) -> None:
        super().__init__()
        a, prefix = builder.architecture, builder.prefix
        self.ngrams = None
        if spec.ngrams and builder.layer in spec.ngrams.layers:
            self.ngrams = NgramEmbedding(builder, spec.ngrams)
            self.injection = NgramInjection(builder, spec.ngrams, spec.streams)
        self.mixer_reader = StreamReader(prefix + "attn_hyper_connection", a, spec, writes=True)
        self.mixer = mixer(builder)
        self.mlp_reader = StreamReader(prefix + "mlp_hyper_connection", a, spec, writes=True)
        self.mlp = mlp(builder)

    def forward(
        self, streams: Tensor, pending: GatedWrite | None, batch: Batch
    ) -> tuple[Tensor, GatedWrite]:
        if self.ngrams:
            if pending:
                pending.write_to(streams)
                pending = None
            self.injection(streams, self.ngrams(batch), batch)
        x, gates = self.mixer_reader.read(streams, pending)
        x, gates = self.mlp_reader.read(streams, GatedWrite(self.mixer(x, batch), gates))
        return streams, GatedWrite(self.mlp(x), gates)
