"""A mixture of experts, as a block's MLP."""

from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.layers.collectives import ParallelState
from octavo.layers.linear import Linear
from octavo.layers.moe import Experts, RoutingBias
from octavo.models.blocks.branch import Branch, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.mlp import MLP, MLPSplit
from octavo.models.config.hf import unsupported
from octavo.weights.formats import Quantization
from octavo.weights.unstacked import Stacking

STACKED_EXPERTS = {
    r"\.experts\.(gate_up_proj|up_proj|down_proj)(_scale|_scale_inv)?$": r".experts.\1.weight\2"
}
"""`Names.respelled` for transformers' stacked experts, which are bare parameters, not modules."""
MIXTRAL_EXPERTS = {
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
}
"""`Names.respelled` for Mixtral's names of an expert's matrices, which other families use too."""


@dataclass(frozen=True, kw_only=True)
class SigmoidRouting:
    """The settings of `ops.topk_sigmoid`."""

    bias: str = ""
    """The name of the bias tensor within a block, if there is one."""
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0

    def check(self, experts: int, top_k: int) -> None:
        groups = self.groups
        if groups != 1 and (not 1 < groups <= min(32, experts // 2) or experts % groups):
            raise unsupported("n_group", groups, f"up to 32 equal groups of the {experts} experts")
        if not 1 <= self.top_groups <= groups or self.top_groups * experts // groups < top_k:
            supported = f"as many of the {groups} groups as hold {top_k} experts, or more"
            raise unsupported("topk_group", self.top_groups, supported)


@dataclass(frozen=True)
class MoESpec:
    """The sizes and routing of a mixture of experts."""

    experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool = True
    """Whether the weights of a token's chosen experts are scaled to sum to one."""
    sigmoid: SigmoidRouting | None = None
    """None if a softmax scores the experts."""
    bias: bool = False
    """Whether the router's projection and the experts' have biases."""
    clamp: ops.ClampedSwiGLU | None = None
    """The experts' activation, in place of the architecture's."""
    stacking: Stacking | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.experts <= ops.MAX_EXPERTS:
            raise unsupported("a number of experts of", self.experts, f"1 to {ops.MAX_EXPERTS}")
        if not 1 <= self.top_k <= self.experts:
            raise unsupported("num_experts_per_tok", self.top_k, f"1 to all {self.experts} experts")
        if self.sigmoid:
            self.sigmoid.check(self.experts, self.top_k)


class SparseMLP(Branch):
    """A router and its experts. Every rank holds the whole router, and a part of each expert.
    With expert parallelism it holds some experts whole instead.

    Every token also passes through the `shared` expert, whose output is scaled by the sigmoid of
    `shared_gate`, if there is one. `width` is that of the experts, if not the block's.
    """

    def __init__(
        self,
        builder: BlockBuilder,
        moe: MoESpec,
        shared: MLP | None = None,
        shared_gate: Linear | None = None,
        width: int | None = None,
    ) -> None:
        super().__init__()
        a, names = builder.architecture, builder.names
        self.moe = moe
        self.router = builder.linear(
            names.router, a.hidden_size, moe.experts, bias=moe.bias, role="exact"
        )
        bias = moe.sigmoid and moe.sigmoid.bias
        self.bias = RoutingBias(builder.prefix + bias, moe.experts) if bias else None
        self.experts = Experts(
            builder.prefix + names.experts,
            moe.experts,
            width or a.hidden_size,
            moe.intermediate_size,
            moe.clamp or a.activation,
            gated=a.gated,
            bias=moe.bias,
            stacking=moe.stacking,
        )
        self.shared = shared
        self.shared_gate = shared_gate

    def route(self, x: Tensor) -> ops.Routing:
        moe, logits = self.moe, self.router(x)
        if not moe.sigmoid:
            return ops.topk_softmax(logits, moe.top_k, renormalize=moe.renormalize)
        return ops.topk_sigmoid(
            logits,
            moe.top_k,
            self.bias.values if self.bias else None,
            groups=moe.sigmoid.groups,
            top_groups=moe.sigmoid.top_groups,
            renormalize=moe.renormalize,
            scale=moe.sigmoid.scale,
        )

    def forward(self, x: Tensor) -> Tensor:
        shared = (each(x) for each in (self.shared, self.shared_gate) if each)
        return self.experts(x, self.route(x), *shared)

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return None if self.experts.is_divided else self._split(quantization).obstacle(shards)

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        if not self.experts.is_divided:
            self.experts.shards = self._split(quantization).shard_specs(parallel)

    def _split(self, quantization: Quantization) -> MLPSplit:
        group = group_size(quantization, f"{self.experts.name}.0.down_proj")
        return MLPSplit(self.experts.inner, group, 2 if self.experts.gated else 1)


class LatentSparseMLP(SparseMLP):
    """Routed experts in a narrower space, between two `projections` that every rank holds whole."""

    shared: MLP

    def __init__(
        self,
        builder: BlockBuilder,
        moe: MoESpec,
        shared: MLP,
        projections: tuple[str, str],
        width: int,
    ) -> None:
        super().__init__(builder, moe, shared, width=width)
        a = builder.architecture
        self.narrow = builder.linear(projections[0], a.hidden_size, width, bias=a.mlp_bias)
        self.widen = builder.linear(projections[1], width, a.hidden_size, bias=a.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        out = self.widen(self.experts(self.narrow(x), self.route(x)))
        ops.copy(out, self.shared(x), accumulate=True)
        return out

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        if self.widen.has_bias:
            return "each rank would add the bias of the experts' latent projection"
        return super().shard_obstacle(shards, quantization)
