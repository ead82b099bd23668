"""Llama, whose names are the defaults."""

from octavo.layers.norm import NormSpec
from octavo.models.config import HFConfig, activation_of, rotary_of
from octavo.models.decoder import Architecture, Decoder, Names


def llama(config: HFConfig, max_length: int | None) -> Decoder:
    architecture = Architecture(
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        norm=NormSpec(config.rms_norm_eps),
        activation=activation_of(config.hidden_act),
        gated=True,
        tied_head=config.tie_word_embeddings,
        rotary=rotary_of(config, config.head_dim),
        attention_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
    )
    return Decoder(architecture, Names(), max_length)
