"""MiniMax-M2: experts chosen by sigmoids, and norms of queries and keys that span all heads."""

from functools import partial

from octavo.models.architecture import Names
from octavo.models.blocks.attention import WholeNormAttention
from octavo.models.blocks.deepseek_moe import ignoring_layers
from octavo.models.blocks.experts import (
    MIXTRAL_EXPERTS,
    STACKED_EXPERTS,
    MoESpec,
    SigmoidRouting,
    SparseMLP,
)
from octavo.models.config.hf import HFConfig, refuse_settings, require_settings
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama

_RESPELLED = STACKED_EXPERTS | MIXTRAL_EXPERTS | {r"\.block_sparse_moe\.": ".mlp."}
# Published configs state these, and transformers does not read them.
_ONLY_VALUES = {
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_layer",
}


def minimax_m2(config: HFConfig, max_length: int | None) -> Decoder:
    refuse_settings(config, "shared_intermediate_size", "sliding_window")
    require_settings(config, _ONLY_VALUES)
    a = like_llama(config, max_length, rotary=rotary_of(config, max_length, partial=True))
    sizes = config.num_local_experts, config.num_experts_per_tok, a.intermediate_size
    moe = MoESpec(*sizes, sigmoid=SigmoidRouting(bias="mlp.e_score_correction_bias"))
    ignored = ignoring_layers(a.layers, getattr(config, "num_mtp_modules", 0) or 0)
    names = Names(ignored=ignored, respelled=_RESPELLED)
    return Decoder(a, names, mixer=WholeNormAttention, mlp=partial(SparseMLP, moe=moe))


ARCHITECTURES = {"MiniMaxM2ForCausalLM": minimax_m2}
