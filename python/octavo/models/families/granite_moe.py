"""GraniteMoE: Granite with a mixture of experts in every block."""

from functools import partial

from octavo.models.architecture import Names
from octavo.models.blocks.experts import RESPELLED, Mixture, SparseMLP
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.families.granite import like_granite

_RESPELLED = RESPELLED | {
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.(layer\.)?": ".gate.",
    r"\.input_linear\.": ".experts.gate_up_proj.",
    r"\.output_linear\.": ".experts.down_proj.",
}


def granite_moe(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_granite(config, max_length)
    # Its softmax of the top k equals the top k of a softmax, renormalised.
    mixture = Mixture(config.num_local_experts, config.num_experts_per_tok, a.intermediate_size)
    return Decoder(a, Names(respelled=_RESPELLED), mlp=partial(SparseMLP, mixture=mixture))


ARCHITECTURES = {"GraniteMoeForCausalLM": granite_moe}
