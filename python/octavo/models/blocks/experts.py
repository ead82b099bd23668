"""A block's second branch as a mixture of experts."""

from dataclasses import dataclass

from torch import Tensor, nn

from octavo import ops
from octavo.layers.moe import Experts
from octavo.models.blocks.transformer import BlockBuilder
from octavo.models.config.hf import unsupported

RESPELLED = {r"\.experts\.(gate_up_proj|down_proj)(_scale|_scale_inv)?$": r".experts.\1.weight\2"}
"""transformers keeps stacked experts as bare parameters. This names them as modules."""
NUMBERED = {
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
}
"""Mixtral's names for an expert's matrices, which other families have taken over."""


@dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    intermediate_size: int
    renormalize: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.experts <= ops.MAX_EXPERTS:
            raise unsupported("a number of experts of", self.experts, f"1 to {ops.MAX_EXPERTS}")
        if not 1 <= self.top_k <= self.experts:
            raise unsupported("num_experts_per_tok", self.top_k, f"1 to all {self.experts} experts")


class SparseMLP(nn.Module):
    def __init__(self, builder: BlockBuilder, mixture: Mixture) -> None:
        super().__init__()
        a = builder.architecture
        self.mixture = mixture
        self.router = builder.linear("mlp.gate", a.hidden_size, mixture.experts, role="exact")
        self.experts = Experts(
            builder.prefix + "mlp.experts",
            mixture.experts,
            a.hidden_size,
            mixture.intermediate_size,
            a.activation,
        )

    def route(self, x: Tensor) -> ops.Routing:
        mixture = self.mixture
        return ops.topk_softmax(self.router(x), mixture.top_k, renormalize=mixture.renormalize)

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.route(x))
