"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most blocks, and gated attention in the others."""

from dataclasses import replace
from functools import partial
from typing import Any

from octavo.layers.norm import NormSpec
from octavo.models.architecture import WRAPPED_TEXT_MODEL, Names, biases
from octavo.models.blocks.attention import GatedAttention
from octavo.models.blocks.builder import by_layer_type
from octavo.models.blocks.delta_net import DeltaNetSpec, GatedDeltaNet
from octavo.models.blocks.experts import STACKED_EXPERTS
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import MakeMLP
from octavo.models.config.hf import FULL, HFConfig, unsupported
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.families.qwen_moe import sparse_mlp, with_shared_expert
from octavo.models.llama import like_llama

_NAMES = Names(ignored=r"\.inv_freq$|^mtp\.", respelled=STACKED_EXPERTS)
_WRAPPED_NAMES = replace(
    _NAMES,
    ignored=rf"{_NAMES.ignored}|^(model\.)?visual\.",
    respelled=STACKED_EXPERTS | WRAPPED_TEXT_MODEL,
)


def qwen3_next(config: HFConfig, max_length: int | None) -> Decoder:
    mlp = sparse_mlp(config, shared=True)
    return _decoder(config, max_length, _NAMES, mlp, interleaved=True)


def qwen3_5(config: HFConfig, max_length: int | None) -> Decoder:
    """The language model alone, also of a checkpoint that has a vision tower."""
    return _decoder(config, max_length, _WRAPPED_NAMES, MLP)


def qwen3_5_moe(config: HFConfig, max_length: int | None) -> Decoder:
    mlp = partial(with_shared_expert, config=config.get_text_config(), renormalize=True)
    return _decoder(config, max_length, _WRAPPED_NAMES, mlp)


def _decoder(
    config: HFConfig, max_length: int | None, names: Names, mlp: MakeMLP, **layout: Any
) -> Decoder:
    text = config.get_text_config()
    if (gate := getattr(text, "output_gate_type", None)) not in (None, "silu", "swish"):
        raise unsupported("output_gate_type", gate, "silu, swish")
    architecture = like_llama(
        text,
        max_length,
        tied_head=config.tie_word_embeddings,
        norm=NormSpec(text.rms_norm_eps, weight_offset=1),
        rotary=rotary_of(text, max_length, partial=True),
        head_norms=True,
        **biases(text.attention_bias, mlp=False),
    )
    spec = DeltaNetSpec(
        key_heads=text.linear_num_key_heads,
        value_heads=text.linear_num_value_heads,
        key_size=text.linear_key_head_dim,
        value_size=text.linear_value_head_dim,
        kernel_size=text.linear_conv_kernel_dim,
        **layout,
    )
    mixers = {FULL: GatedAttention, "linear_attention": partial(GatedDeltaNet, spec=spec)}
    return Decoder(architecture, names, mixer=by_layer_type(text.layer_types, mixers), mlp=mlp)


ARCHITECTURES = {
    "Qwen3NextForCausalLM": qwen3_next,
    "Qwen3_5ForCausalLM": qwen3_5,
    "Qwen3_5ForConditionalGeneration": qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5_moe,
}
