"""GPT-2: learned positions, LayerNorm, and matrices stored transposed."""

from octavo.layers.norm import NormSpec
from octavo.models.config import HFConfig, activation_of
from octavo.models.decoder import Architecture, Decoder, Names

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
    transposed=True,
    ignored=r"\.attn\.(masked_)?bias$",  # The causal mask.
)


def gpt2(config: HFConfig, max_length: int | None) -> Decoder:
    head_size = config.n_embd // config.n_head

    def attention_scale(layer: int) -> float:
        scale = head_size**-0.5 if config.scale_attn_weights else 1.0
        return scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale

    architecture = Architecture(
        vocab_size=config.vocab_size,
        max_positions=config.n_positions,
        layers=config.n_layer,
        hidden_size=config.n_embd,
        intermediate_size=config.n_inner or 4 * config.n_embd,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_size=head_size,
        norm=NormSpec(config.layer_norm_epsilon, center=True, bias=True),
        activation=activation_of(config.activation_function),
        gated=False,
        tied_head=config.tie_word_embeddings,
        attention_bias=True,
        mlp_bias=True,
        attention_scale=attention_scale,
    )
    return Decoder(architecture, NAMES, max_length)
