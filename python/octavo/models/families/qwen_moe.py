"""Qwen2 and Qwen3 with experts in some or all blocks. Qwen2 adds a shared expert."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SparseMLP
from octavo.models.blocks.mlp import MLP
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.decoder import Decoder
from octavo.models.families.qwen import like_qwen3
from octavo.models.llama import like_llama


class _WithSharedExpert(SparseMLP):
    """Routed experts, and one gated expert that every token passes through."""

    def __init__(self, builder: BlockBuilder, moe: MoESpec, shared_size: int) -> None:
        super().__init__(builder, moe)
        a, module = builder.architecture, "mlp.shared_expert"
        names = Names(up=(f"{module}.gate_proj", f"{module}.up_proj"), down=f"{module}.down_proj")
        sized = builder.with_architecture(intermediate_size=shared_size)
        self.shared = MLP(replace(sized, names=names))
        self.shared_gate = builder.linear(f"{module}_gate", a.hidden_size, 1, role="exact")

    def forward(self, x: Tensor) -> Tensor:
        return self.experts(x, self.route(x), self.shared(x), self.shared_gate(x))


def qwen2_moe(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_llama(config, max_length, windows=windows_of(config), qkv_bias=config.qkv_bias)
    shared_size = config.shared_expert_intermediate_size
    return _decoder(config, a, partial(_WithSharedExpert, shared_size=shared_size))


def qwen3_moe(config: HFConfig, max_length: int | None) -> Decoder:
    return _decoder(config, like_qwen3(config, max_length), SparseMLP)


def _decoder(
    config: HFConfig, a: Architecture, sparse: Callable[[BlockBuilder, MoESpec], nn.Module]
) -> Decoder:
    def mlp(builder: BlockBuilder) -> nn.Module:
        skipped = (builder.layer + 1) % config.decoder_sparse_step
        if skipped or builder.layer in config.mlp_only_layers or not config.num_experts:
            return MLP(builder)
        sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
        return sparse(builder, MoESpec(*sizes, renormalize=config.norm_topk_prob))

    return Decoder(a, Names(respelled=STACKED_EXPERTS), mlp=mlp)


ARCHITECTURES = {"Qwen2MoeForCausalLM": qwen2_moe, "Qwen3MoeForCausalLM": qwen3_moe}
