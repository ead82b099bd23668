"""GPT-NeoX (Pythia): parallel branches as a rule, and rotary positions on a part of each head."""

from octavo.layers.norm import layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import Block, ParallelBlock
from octavo.models.config.hf import HFConfig, activation_of
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder

NAMES = Names(
    base="gpt_neox.",
    embedding="embed_in",
    qkv=("attention.query_key_value",),
    attention_out="attention.dense",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
    final_norm="final_layer_norm",
    head="embed_out",
    interleaved_qkv=True,
    ignored=r"\.inv_freq$|\.attention\.(masked_)?bias$",
    respelled={r"^lm_head\.": "embed_out."},
)


def gpt_neox(config: HFConfig, max_length: int | None) -> Decoder:
    architecture = Architecture.of(
        config,
        max_length,
        norm=layer_norm(config.layer_norm_eps),
        activation=activation_of(config.hidden_act),
        rotary=rotary_of(config, max_length, partial=True),
        **biases(config.attention_bias, mlp=True),
    )
    block = ParallelBlock if config.use_parallel_residual else Block
    return Decoder(architecture, NAMES, block=block)


ARCHITECTURES = {"GPTNeoXForCausalLM": gpt_neox}
