"""A mixture of experts, as a block's MLP."""

from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.layers.collectives import ParallelState
from octavo.layers.moe import Experts
from octavo.models.blocks.branch import Branch, group_size
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.mlp import MLPSplit
from octavo.models.config.hf import unsupported
from octavo.weights.formats import Quantization

STACKED_EXPERTS = {
    r"\.experts\.(gate_up_proj|down_proj)(_scale|_scale_inv)?$": r".experts.\1.weight\2"
}
"""`Names.respelled` for transformers' stacked experts, which are bare parameters, not modules."""
MIXTRAL_EXPERTS = {
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
}
"""`Names.respelled` for Mixtral's names of an expert's matrices, which other families use too."""


@dataclass(frozen=True)
class MoESpec:
    """The sizes and routing of a mixture of experts."""

    experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool = True
    """Whether the weights of a token's chosen experts are scaled to sum to one."""

    def __post_init__(self) -> None:
        if not 1 <= self.experts <= ops.MAX_EXPERTS:
            raise unsupported("a number of experts of", self.experts, f"1 to {ops.MAX_EXPERTS}")
        if not 1 <= self.top_k <= self.experts:
            raise unsupported("num_experts_per_tok", self.top_k, f"1 to all {self.experts} experts")


class SparseMLP(Branch):
    """A router and its experts. Every rank holds the whole router, and a part of each expert."""

    def __init__(self, builder: BlockBuilder, moe: MoESpec) -> None:
        super().__init__()
        a = builder.architecture
        self.moe = moe
        self.router = builder.linear("mlp.gate", a.hidden_size, moe.experts, role="exact")
        self.experts = Experts(
            builder.prefix + "mlp.experts",
            moe.experts,
            a.hidden_size,
            moe.intermediate_size,
            a.activation,
        )

    def route(self, x: Tensor) -> ops.Routing:
        moe = self.moe
        return ops.topk_softmax(self.router(x), moe.top_k, renormalize=moe.renormalize)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.route(x))

    def shard_obstacle(self, shards: int, quantization: Quantization) -> str | None:
        return self._split(quantization).obstacle(shards)

    def keep_shard(self, parallel: ParallelState, quantization: Quantization) -> None:
        self.experts.shards = self._split(quantization).shard_specs(parallel)

    def _split(self, quantization: Quantization) -> MLPSplit:
        group = group_size(quantization, f"{self.experts.name}.0.down_proj")
        return MLPSplit(self.experts.inner, group, gated=True)
