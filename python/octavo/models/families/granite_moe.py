"""GraniteMoE: Granite with a mixture of experts in every block."""

from functools import partial

from octavo.models.architecture import Names
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SparseMLP
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.families.granite import like_granite

_RESPELLED = STACKED_EXPERTS | {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.(layer\.)?": ".gate.",
    r"\.input_linear\.": ".experts.gate_up_proj.",
    r"\.output_linear\.": ".experts.down_proj.",
}


def granite_moe(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_granite(config, max_length)
    # Granite's softmax of the top k equals the top k of a softmax, renormalised.
    moe = MoESpec(config.num_local_experts, config.num_experts_per_tok, a.intermediate_size)
    return Decoder(a, Names(respelled=_RESPELLED), mlp=partial(SparseMLP, moe=moe))


ARCHITECTURES = {"GraniteMoeForCausalLM": granite_moe}
