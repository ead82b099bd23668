"""Gemma scales its embeddings. Gemma 2 adds norms after the branches, soft caps and windows, and
Gemma 3 normalises each head and gives its windowed layers a rotary table of their own.
"""

from dataclasses import replace
from typing import Any

from octavo.layers.norm import NormSpec
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import SandwichBlock
from octavo.models.config.hf import SLIDING, HFConfig, activation_of, refuse_settings, windows_of
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.models.vision import siglip
from octavo.models.vision.decoder import LLAVA_NAMES, VisionLanguageModel

NAMES = Names(mlp_norm="pre_feedforward_layernorm")
MULTIMODAL_NAMES = replace(
    LLAVA_NAMES,
    mlp_norm=NAMES.mlp_norm,
    ignored=rf"\.(inv_freq|position_ids)$|{siglip.UNREAD}",
    respelled={**LLAVA_NAMES.respelled, **siglip.RESPELLED},
)


def gemma(config: HFConfig, max_length: int | None) -> Decoder:
    # The first releases say "gelu", and were trained with its approximation.
    name = "gelu_pytorch_tanh" if config.hidden_act == "gelu" else config.hidden_act
    return Decoder(_like_gemma(config, max_length, activation=activation_of(name)), Names())


def gemma2(config: HFConfig, max_length: int | None) -> Decoder:
    cap = config.attn_logit_softcapping or 0.0
    return Decoder(_like_gemma2(config, max_length, attention_cap=cap), NAMES, block=SandwichBlock)


def gemma3(config: HFConfig, max_length: int | None) -> Decoder:
    text = config.get_text_config()
    refuse_settings(text, "attn_logit_softcapping")
    architecture = _like_gemma2(
        text, max_length, head_norms=True, window_rotary=rotary_of(text, max_length, SLIDING)
    )
    if text is config:
        return Decoder(architecture, NAMES, block=SandwichBlock)
    tower = siglip.Gemma3Tower(config)
    return VisionLanguageModel(architecture, MULTIMODAL_NAMES, tower, block=SandwichBlock)


def _like_gemma(config: HFConfig, max_length: int | None, **overrides: Any) -> Architecture:
    return like_llama(
        config,
        max_length,
        norm=NormSpec(config.rms_norm_eps, weight_offset=1),
        embedding_scale=config.hidden_size**0.5,
        **biases(config.attention_bias, mlp=False),
        **overrides,
    )


def _like_gemma2(config: HFConfig, max_length: int | None, **overrides: Any) -> Architecture:
    return _like_gemma(
        config,
        max_length,
        activation=activation_of(config.hidden_activation),
        windows=windows_of(config),
        attention_scale=config.query_pre_attn_scalar**-0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
        **overrides,
    )


ARCHITECTURES = {
    "GemmaForCausalLM": gemma,
    "Gemma2ForCausalLM": gemma2,
    "Gemma3ForCausalLM": gemma3,
    "Gemma3ForConditionalGeneration": gemma3,
}
