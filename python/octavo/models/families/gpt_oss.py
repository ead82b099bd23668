"""gpt-oss: attention sinks, a short window in every other layer, and biased, clamped experts."""

from functools import partial

from octavo import ops
from octavo.models.architecture import Names, biases
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec, SparseMLP
from octavo.models.blocks.transformer import TailBlock
from octavo.models.config.hf import HFConfig, unsupported, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.weights.unstacked import Stacking

_NAMES = Names(
    router="mlp.router",
    # Some tools that save MXFP4 again write `_blocks_blocks` and `_blocks_scales`.
    respelled=STACKED_EXPERTS
    | {r"(\.experts\.\w+_proj)(_blocks)?_(bias|blocks|scales)$": r"\1.\3"},
)


def gpt_oss(config: HFConfig, max_length: int | None) -> Decoder:
    if not config.swiglu_limit > 0:
        raise unsupported("swiglu_limit", config.swiglu_limit, "a positive number")
    a = like_llama(
        config,
        max_length,
        activation="silu",
        windows=windows_of(config),
        attention_sinks=True,
        **biases(config.attention_bias, mlp=False),
    )
    # A softmax of the top k equals the top k of a softmax, renormalised.
    moe = MoESpec(
        config.num_local_experts,
        config.num_experts_per_tok,
        a.intermediate_size,
        bias=True,
        # Older versions of transformers have no setting for alpha.
        clamp=ops.ClampedSwiGLU(config.swiglu_limit, getattr(config, "swiglu_alpha", 1.702), 1.0),
        stacking=Stacking(transposed=True, interleaved=True),
    )
    return Decoder(a, _NAMES, block=TailBlock, mlp=partial(SparseMLP, moe=moe))


ARCHITECTURES = {"GptOssForCausalLM": gpt_oss}
