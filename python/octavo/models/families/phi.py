"""Phi-1 and Phi-2 run their branches in parallel. Phi-3 is Llama, with projections stored fused."""

from octavo.layers.norm import layer_norm
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import ParallelBlock
from octavo.models.config.hf import HFConfig, activation_of, refuse_settings, windows_of
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama

PHI = Names(
    attention_out="self_attn.dense",
    mlp_norm="",
    up=("mlp.fc1",),
    down="mlp.fc2",
    final_norm="final_layernorm",
)
PHI3 = Names(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",))


def phi(config: HFConfig, max_length: int | None) -> Decoder:
    refuse_settings(config, "qk_layernorm", "tie_word_embeddings")
    architecture = Architecture.of(
        config,
        max_length,
        norm=layer_norm(config.layer_norm_eps),
        activation=activation_of(config.hidden_act),
        rotary=rotary_of(config, max_length, partial=True),
        head_bias=True,
        **biases(attention=True, mlp=True),
    )
    return Decoder(architecture, PHI, block=ParallelBlock)


def phi3(config: HFConfig, max_length: int | None) -> Decoder:
    rotary = rotary_of(config, max_length, partial=True)
    return Decoder(like_llama(config, max_length, rotary=rotary, windows=windows_of(config)), PHI3)


ARCHITECTURES = {"PhiForCausalLM": phi, "Phi3ForCausalLM": phi3}
