"""LFM2: a short convolution in most blocks. LFM2-MoE has experts in all but the first few."""

from dataclasses import replace
from functools import partial

from torch import nn

from octavo.layers.norm import NormSpec
from octavo.models.architecture import WRAPPED_TEXT_MODEL, Architecture, Names
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.builder import BlockBuilder, by_layer_type
from octavo.models.blocks.experts import (
    MIXTRAL_EXPERTS,
    STACKED_EXPERTS,
    MoESpec,
    SigmoidRouting,
    SparseMLP,
)
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.short_conv import ShortConv
from octavo.models.blocks.transformer import MakeMLP
from octavo.models.config.hf import FULL, HFConfig
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder

_NAMES = Names(
    attention_norm="operator_norm",
    head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    attention_out="self_attn.out_proj",
    mlp_norm="ffn_norm",
    up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
    router="feed_forward.gate",
    experts="feed_forward.experts",
    final_norm="embedding_norm",
    ignored=r"\.inv_freq$|^(model\.)?(vision_tower|multi_modal_projector)\.",
    respelled=STACKED_EXPERTS | MIXTRAL_EXPERTS | WRAPPED_TEXT_MODEL,
)


def lfm2(config: HFConfig, max_length: int | None) -> Decoder:
    """The language model alone, also of a checkpoint that has a vision tower."""
    text = config.get_text_config()
    size = text.intermediate_size
    if text.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        if text.block_ffn_dim_multiplier is not None:
            size = int(text.block_ffn_dim_multiplier * size)
            size += -size % text.block_multiple_of
    a = _architecture(text, max_length)
    return _decoder(text, replace(a, intermediate_size=size, tied_head=config.tie_word_embeddings))


def lfm2_moe(config: HFConfig, max_length: int | None) -> Decoder:
    bias = "feed_forward.expert_bias" if config.use_expert_bias else ""
    moe = MoESpec(
        config.num_experts,
        config.num_experts_per_tok,
        config.moe_intermediate_size,
        renormalize=config.norm_topk_prob,
        sigmoid=SigmoidRouting(bias=bias, scale=config.routed_scaling_factor),
    )

    def mlp(builder: BlockBuilder) -> nn.Module:
        return MLP(builder) if builder.layer < config.num_dense_layers else SparseMLP(builder, moe)

    return _decoder(config, _architecture(config, max_length), mlp)


def _architecture(config: HFConfig, max_length: int | None) -> Architecture:
    return Architecture.of(
        config,
        max_length,
        norm=NormSpec(config.norm_eps),
        activation="silu",
        gated=True,
        rotary=rotary_of(config, max_length),
        head_norms=True,
    )


def _decoder(config: HFConfig, a: Architecture, mlp: MakeMLP = MLP) -> Decoder:
    conv = partial(ShortConv, kernel_size=config.conv_L_cache, bias=config.conv_bias)
    mixer = by_layer_type(config.layer_types, {FULL: Attention, "conv": conv})
    return Decoder(a, _NAMES, mixer=mixer, mlp=mlp)


ARCHITECTURES = {
    "Lfm2ForCausalLM": lfm2,
    "Lfm2VlForConditionalGeneration": lfm2,
    "Lfm2MoeForCausalLM": lfm2_moe,
}
