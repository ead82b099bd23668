"""Mixtral: Mistral with a mixture of experts in every block."""

from functools import partial

from octavo.models.architecture import Names
from octavo.models.blocks.experts import MIXTRAL_EXPERTS, STACKED_EXPERTS, MoESpec, SparseMLP
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama

_RESPELLED = STACKED_EXPERTS | MIXTRAL_EXPERTS | {r"\.block_sparse_moe\.": ".mlp."}


def mixtral(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_llama(config, max_length, windows=windows_of(config))
    moe = MoESpec(config.num_local_experts, config.num_experts_per_tok, a.intermediate_size)
    return Decoder(a, Names(respelled=_RESPELLED), mlp=partial(SparseMLP, moe=moe))


ARCHITECTURES = {"MixtralForCausalLM": mixtral}
