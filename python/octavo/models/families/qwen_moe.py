"""Qwen2 and Qwen3 with experts in some or all blocks. Qwen2 adds a shared expert."""

from torch import nn

from octavo.models.architecture import Names
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SparseMLP
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import MakeMLP
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.decoder import Decoder
from octavo.models.families.qwen import like_qwen3
from octavo.models.llama import like_llama

_NAMES = Names(respelled=STACKED_EXPERTS)


def qwen2_moe(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_llama(config, max_length, windows=windows_of(config), qkv_bias=config.qkv_bias)
    return Decoder(a, _NAMES, mlp=sparse_mlp(config, shared=True))


def qwen3_moe(config: HFConfig, max_length: int | None) -> Decoder:
    return Decoder(like_qwen3(config, max_length), _NAMES, mlp=sparse_mlp(config, shared=False))


def sparse_mlp(config: HFConfig, *, shared: bool, renormalize: bool = False) -> MakeMLP:
    """Experts in the blocks for which the config asks, and a dense MLP in the others.

    With `renormalize` the experts' weights sum to 1, whatever the config says.
    """

    def mlp(builder: BlockBuilder) -> nn.Module:
        skipped = (builder.layer + 1) % config.decoder_sparse_step
        if skipped or builder.layer in config.mlp_only_layers or not config.num_experts:
            return MLP(builder)
        sums_to_one = renormalize or config.norm_topk_prob
        if shared:
            return with_shared_expert(builder, config, sums_to_one)
        return SparseMLP(builder, _moe(config, sums_to_one))

    return mlp


def with_shared_expert(builder: BlockBuilder, config: HFConfig, renormalize: bool) -> SparseMLP:
    """Routed experts, and one with a gate of its own that every token passes through."""
    module = "mlp.shared_expert"
    sized = builder.with_architecture(intermediate_size=config.shared_expert_intermediate_size)
    up = f"{module}.gate_proj", f"{module}.up_proj"
    shared = MLP(sized.with_names(up=up, down=f"{module}.down_proj"))
    gate = builder.linear(f"{module}_gate", config.hidden_size, 1, role="exact")
    return SparseMLP(builder, _moe(config, renormalize), shared, gate)


def _moe(config: HFConfig, renormalize: bool) -> MoESpec:
    sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
    return MoESpec(*sizes, renormalize=renormalize)


ARCHITECTURES = {"Qwen2MoeForCausalLM": qwen2_moe, "Qwen3MoeForCausalLM": qwen3_moe}
