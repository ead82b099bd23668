"""Gemma 4's block."""

from torch import Tensor

from octavo import ops
from octavo.layers.base import Batch
from octavo.layers.moe import RoutingBias
from octavo.layers.norm import Norm
from octavo.layers.scale import Scale
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import MoESpec, SparseMLP
from octavo.models.blocks.per_layer_inputs import PerLayerBranch
from octavo.models.blocks.transformer import MakeMixer, MakeMLP, SandwichBlock, Stream, TailBlock
from octavo.weights.loader import Loader


class RouterNorm(Norm):
    """The RMSNorm before a router, whose weight is `scale` over the root of the width."""

    def load(self, loader: Loader) -> None:
        self.weight = loader.vector(f"{self.name}.scale", self.width) * self.width**-0.5
        self.bias = None


class ScaledExperts(SparseMLP):
    """Experts that each have a factor on their weight, and a router with a norm of its own.

    Unlike other MLPs it takes the residual stream itself, as router and experts normalise it apart.
    """

    def __init__(self, builder: BlockBuilder, moe: MoESpec) -> None:
        super().__init__(builder, moe)
        a, router = builder.architecture, builder.prefix + "router"
        self.norm = builder.norm("pre_feedforward_layernorm_2")
        self.router_norm = RouterNorm(router, a.hidden_size, a.norm)
        self.scales = RoutingBias(f"{router}.per_expert_scale", moe.experts)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(self.router_norm(x))
        routing = ops.topk_softmax(logits, self.moe.top_k, expert_scales=self.scales.values)
        return self.experts(self.norm(x), routing)


class Gemma4Block(SandwichBlock, TailBlock):
    """A sandwich block whose whole output is scaled.

    With `moe`, experts work beside the MLP. With an `input_size`, the block has a per-layer input.
    """

    def __init__(
        self,
        builder: BlockBuilder,
        mixer: MakeMixer,
        mlp: MakeMLP,
        *,
        moe: MoESpec | None = None,
        input_size: int = 0,
    ) -> None:
        super().__init__(builder, mixer, mlp)
        self.experts = ScaledExperts(builder, moe) if moe else None
        if moe:
            self.after_dense = builder.norm("post_feedforward_layernorm_1")
            self.after_experts = builder.norm("post_feedforward_layernorm_2")
        self.per_layer = PerLayerBranch(builder, input_size) if input_size else None
        self.scale = Scale(builder.prefix + "layer_scalar", builder.architecture.hidden_size)

    def forward(
        self, residual: Tensor, branch: Tensor | None, batch: Batch, inputs: Tensor | None = None
    ) -> Stream:
        dense = self.feed_forward(residual, self.mix(residual, branch, batch))
        if self.experts:
            dense = self.after_dense(dense)
            self.after_experts.add_to(dense, self.experts(residual))
        self.after_mlp.add_to(residual, dense)
        if self.per_layer:
            self.per_layer(residual, inputs)
        return self.scale(residual), None
