"""GPT-2: learned positions, LayerNorm, and matrices stored transposed. GPT-BigCode (StarCoder)
stores them plainly, and may have one KV head for all queries.
"""

from dataclasses import replace
from typing import Any

from octavo.layers.norm import layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.attention import Attention
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.config.hf import HFConfig, activation_of, head_size_of
from octavo.models.decoder import Decoder

NAMES = Names(
    base="transformer.",
    embedding="wte",
    positions="wpe",
    block="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    attention_out="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    final_norm="ln_f",
    ignored=r"(\.attn\.(masked_)?|^transformer\.)bias$",  # The causal mask.
)


def gpt2(config: HFConfig, max_length: int | None) -> Decoder:
    def attention(builder: BlockBuilder) -> Attention:
        divisor = builder.layer + 1 if config.scale_attn_by_inverse_layer_idx else 1
        return Attention(builder.with_architecture(attention_scale=_scale(config) / divisor))

    return Decoder(_like_gpt2(config, max_length), replace(NAMES, transposed=True), mixer=attention)


def gpt_bigcode(config: HFConfig, max_length: int | None) -> Decoder:
    kv_heads = 1 if config.multi_query else config.n_head
    architecture = _like_gpt2(config, max_length, attention_scale=_scale(config), kv_heads=kv_heads)
    return Decoder(architecture, replace(NAMES, interleaved_qkv=True))


def _like_gpt2(config: HFConfig, max_length: int | None, **overrides: Any) -> Architecture:
    return Architecture.of(
        config,
        max_length,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        norm=layer_norm(config.layer_norm_epsilon),
        activation=activation_of(config.activation_function),
        learned_positions=config.n_positions,
        **biases(attention=True, mlp=True),
        **overrides,
    )


def _scale(config: HFConfig) -> float:
    return head_size_of(config) ** -0.5 if config.scale_attn_weights else 1.0


ARCHITECTURES = {"GPT2LMHeadModel": gpt2, "GPTBigCodeForCausalLM": gpt_bigcode}
