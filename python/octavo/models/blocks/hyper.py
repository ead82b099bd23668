"""The block of a `MultiStreamDecoder` whose branches have hyper-connections."""

from torch import Tensor, nn

from octavo.layers.base import Batch
from octavo.layers.hyper_connection import HyperConnection, HyperSpec, HyperWrite
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.transformer import MakeMixer, MakeMLP
from octavo.models.config.hf import HFConfig

HYPER_NAMES = {r"\.hc_(attn|ffn)_(fn|base|scale)$": r".\1_hc.\2"}
"""`Names.respelled` for the publishers' names of a block's hyper-connections."""


def hyper_spec(config: HFConfig) -> HyperSpec:
    return HyperSpec(config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps, config.rms_norm_eps)


class HyperBlock(nn.Module):
    """The pre-norm block, with a hyper-connection in place of each residual addition.

    The connections apply the norms, which must be RMSNorms with the `norm_eps` of `spec`.
    """

    def __init__(
        self, builder: BlockBuilder, mixer: MakeMixer, mlp: MakeMLP, spec: HyperSpec
    ) -> None:
        super().__init__()
        names, width = builder.names, builder.architecture.hidden_size
        self.mixer_connection = HyperConnection(builder.prefix + "attn_hc", width, spec)
        self.mixer_norm = builder.norm(names.attention_norm)
        self.mixer = mixer(builder)
        self.mlp_connection = HyperConnection(builder.prefix + "ffn_hc", width, spec)
        self.mlp_norm = builder.norm(names.mlp_norm)
        self.mlp = mlp(builder)

    def forward(
        self, streams: Tensor, pending: HyperWrite | None, batch: Batch
    ) -> tuple[Tensor, HyperWrite]:
        x, gates = self.mixer_connection(streams, pending, self.mixer_norm)
        pending = HyperWrite(self.mixer(x, batch), gates)
        x, gates = self.mlp_connection(streams, pending, self.mlp_norm)
        return streams, HyperWrite(self.feed_forward(x, batch), gates)

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mlp(x)
