"""Falcon in its three designs: 7B's (one norm, one KV head), 40B's (two norms, grouped heads) and
RefinedWeb's (sequential branches, ALiBi).
"""

from dataclasses import replace

import torch

from octavo.layers.norm import layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import ParallelBlock
from octavo.models.config.hf import HFConfig, activation_of, rope_parameters_of, unsupported
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder

NAMES = Names(
    base="transformer.",
    embedding="word_embeddings",
    block="h",
    qkv=("self_attention.query_key_value",),
    attention_out="self_attention.dense",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    final_norm="ln_f",
    interleaved_qkv=True,
)


def falcon(config: HFConfig, max_length: int | None) -> Decoder:
    grouped = config.new_decoder_architecture
    if config.alibi and (kind := rope_parameters_of(config)["rope_type"]) != "default":
        raise unsupported("rope_scaling", kind, "none together with alibi")
    if grouped and not config.parallel_attn:
        raise unsupported("parallel_attn", False, "true, with new_decoder_architecture")
    architecture = Architecture.of(
        config,
        max_length,
        intermediate_size=config.ffn_hidden_size,
        kv_heads=config.num_kv_heads if grouped or not config.multi_query else 1,
        norm=layer_norm(config.layer_norm_epsilon),
        activation=activation_of(config.activation),
        rotary=None if config.alibi else rotary_of(config, max_length),
        alibi_slopes=_slopes(config.num_attention_heads, config.head_dim) if config.alibi else (),
        **biases(config.bias, config.bias),
    )
    if not config.parallel_attn:
        return Decoder(architecture, NAMES)
    if grouped and config.num_ln_in_parallel_attn != 1:
        names = replace(NAMES, attention_norm="ln_attn", mlp_norm="ln_mlp")
    else:
        names = replace(NAMES, mlp_norm="")
    return Decoder(architecture, names, block=ParallelBlock)


def _slopes(heads: int, head_size: int) -> tuple[float, ...]:
    """ALiBi's geometric series for a power of two; further heads take the slopes in between.

    Falcon keeps them in bfloat16, and scales them along with the scores.
    """
    whole = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    slopes = torch.tensor([2 ** (-4 * step / whole) for step in steps], dtype=torch.bfloat16)
    return tuple(slope * head_size**-0.5 for slope in slopes.tolist())


ARCHITECTURES = {"FalconForCausalLM": falcon}
