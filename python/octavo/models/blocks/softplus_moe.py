"""DeepSeek-V4's mixture of experts, whose first blocks choose experts by the token's id alone."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.moe import RoutingBias, RoutingTable
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import MoESpec, SparseMLP
from octavo.models.blocks.hyper import HyperBlock
from octavo.models.blocks.mlp import MLP


class SoftplusMLP(SparseMLP):
    """Experts that `ops.topk_softplus` weighs. A bias helps choose them, or a table lists them."""

    shared: MLP

    def __init__(
        self, builder: BlockBuilder, moe: MoESpec, shared: MLP, scale: float, by_token: bool
    ) -> None:
        super().__init__(builder, moe, shared)
        self.scale, self.table = scale, None
        router, vocabulary = builder.prefix + builder.names.router, builder.architecture.vocab_size
        if by_token:
            self.table = RoutingTable(f"{router}.tid2eid", vocabulary, moe.top_k, moe.experts)
        else:
            self.bias = RoutingBias(f"{router}.e_score_correction_bias", moe.experts)

    def forward(self, x: Tensor, token_ids: Tensor | None = None) -> Tensor:
        routing = ops.topk_softplus(
            self.router(x),
            self.moe.top_k,
            self.bias.values if self.bias else None,
            table=self.table.values if self.table else None,
            token_ids=token_ids if self.table else None,
            scale=self.scale,
        )
        return self.experts(x, routing, self.shared(x))


class TokenRoutedBlock(HyperBlock):
    """A block that hands the tokens' ids to its `SoftplusMLP`."""

    def feed_forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.mlp(x, batch.token_ids)
