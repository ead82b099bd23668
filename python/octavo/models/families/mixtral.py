"""Mixtral: Mistral with a mixture of experts in every block."""

from functools import partial

from octavo.models.architecture import Names
from octavo.models.blocks.experts import NUMBERED, RESPELLED, Mixture, SparseMLP
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama

_RESPELLED = RESPELLED | NUMBERED | {r"\.block_sparse_moe\.": ".mlp."}


def mixtral(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_llama(config, max_length, windows=windows_of(config))
    mixture = Mixture(config.num_local_experts, config.num_experts_per_tok, a.intermediate_size)
    return Decoder(a, Names(respelled=_RESPELLED), mlp=partial(SparseMLP, mixture=mixture))


ARCHITECTURES = {"MixtralForCausalLM": mixtral}
