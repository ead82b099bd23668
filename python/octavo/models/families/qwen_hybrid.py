"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most blocks, and gated attention in the others."""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.layers.norm import NormSpec
from octavo.models.architecture import WRAPPED_TEXT_MODEL, Architecture, Names, biases
from octavo.models.blocks.attention import GatedAttention
from octavo.models.blocks.builder import by_layer_type
from octavo.models.blocks.delta_net import DeltaNetSpec, GatedDeltaNet
from octavo.models.blocks.experts import STACKED_EXPERTS
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import Block, MakeMLP
from octavo.models.config.hf import FULL, HFConfig, unsupported
from octavo.models.config.rope import interleaved, rotary_of
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import MtpHead, MtpNames
from octavo.models.families.qwen_moe import sparse_mlp, with_shared_expert
from octavo.models.llama import like_llama
from octavo.models.vision.decoder import VisionLanguageModel
from octavo.models.vision.qwen import RESPELLED, Qwen3Tower

_NAMES = Names(ignored=r"\.inv_freq$|^mtp\.", respelled=STACKED_EXPERTS)
_WRAPPED_NAMES = replace(_NAMES, respelled=STACKED_EXPERTS | WRAPPED_TEXT_MODEL | RESPELLED)
_TEXT_NAMES = replace(_WRAPPED_NAMES, ignored=f"{_NAMES.ignored}|{Qwen3Tower.tensors}")


def qwen3_next(config: HFConfig, max_length: int | None) -> Decoder:
    mlp = sparse_mlp(config, shared=True)
    return _decoder(config, max_length, _NAMES, mlp, interleaved=True)


def qwen3_5(config: HFConfig, max_length: int | None) -> Decoder:
    return _decoder(config, max_length, names_of(config), MLP)


def qwen3_5_moe(config: HFConfig, max_length: int | None) -> Decoder:
    mlp = partial(with_shared_expert, config=config.get_text_config(), renormalize=True)
    return _decoder(config, max_length, names_of(config), mlp)


def names_of(config: HFConfig) -> Names:
    """A config of the language model alone may come with a checkpoint that has the tower too."""
    return _TEXT_NAMES if config.get_text_config() is config else _WRAPPED_NAMES


def like_qwen3_5(config: HFConfig, max_length: int | None) -> Architecture:
    """The architecture of a config's language model, with M-RoPE if it takes images."""
    text = config.get_text_config()
    rotary = rotary_of(text, max_length, partial=True)
    return like_llama(
        text,
        max_length,
        tied_head=config.tie_word_embeddings,
        norm=NormSpec(text.rms_norm_eps, weight_offset=1),
        rotary=rotary if text is config else interleaved(rotary, text, (11, 11, 10)),
        head_norms=True,
        **biases(text.attention_bias, mlp=False),
    )


def delta_net_of(text: HFConfig, **settings: Any) -> DeltaNetSpec:
    return DeltaNetSpec(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_size=text.linear_key_head_dim,
        value_size=text.linear_value_head_dim,
        kernel_size=text.linear_conv_kernel_dim,
        **settings,
    )


def _decoder(
    config: HFConfig, max_length: int | None, names: Names, mlp: MakeMLP, **layout: Any
) -> Decoder:
    text = config.get_text_config()
    if (gate := getattr(text, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise unsupported("output_gate_type", gate, "silu, swish")
    architecture, spec = like_qwen3_5(config, max_length), delta_net_of(text, **layout)
    mixers = {FULL: GatedAttention, "linear_attention": partial(GatedDeltaNet, spec=spec)}
    tower = None if text is config else Qwen3Tower(config, architecture.max_length)
    mixer = by_layer_type(text.layer_types, mixers)
    model = VisionLanguageModel(architecture, names, tower, mixer=mixer, mlp=mlp)
    if getattr(text, "mtp_num_hidden_layers", 1):  # Qwen3-Next's config does not mention its head.
        block = partial(Block, mixer=GatedAttention, mlp=mlp)
        model.own_head = partial(MtpHead, blocks=[block], names=MtpNames())
    return model


ARCHITECTURES = {
    "Qwen3NextForCausalLM": qwen3_next,
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5_moe,
}
