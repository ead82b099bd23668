"""GraniteMoE: Granite with a mixture of experts in every block."""

from functools import partial

from octavo.models.architecture import Names
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SparseMLP
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.families.granite import like_granite

RESPELLED = STACKED_EXPERTS | {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.(layer\.)?": ".gate.",
    r"\.mlp\.input_linear\.": ".mlp.experts.gate_up_proj.",
    r"\.mlp\.output_linear\.": ".mlp.experts.down_proj.",
}


def moe_of(config: HFConfig) -> MoESpec:
    # Granite's softmax of the top k equals the top k of a softmax, renormalised.
    return MoESpec(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)


def granite_moe(config: HFConfig, max_length: int | None) -> Decoder:
    mlp = partial(SparseMLP, moe=moe_of(config))
    return Decoder(like_granite(config, max_length), Names(respelled=RESPELLED), mlp=mlp)


ARCHITECTURES = {"GraniteMoeForCausalLM": granite_moe}
