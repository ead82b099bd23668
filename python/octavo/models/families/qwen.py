"""Qwen2 adds biases to Llama's queries, keys and values; Qwen3 normalises each head instead."""

from octavo.models.architecture import Architecture, Names, biases
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama


def qwen2(config: HFConfig, max_length: int | None) -> Decoder:
    architecture = like_llama(config, max_length, windows=windows_of(config), qkv_bias=True)
    return Decoder(architecture, Names())


def like_qwen3(config: HFConfig, max_length: int | None) -> Architecture:
    return like_llama(
        config,
        max_length,
        windows=windows_of(config),
        head_norms=True,
        **biases(config.attention_bias, mlp=False),
    )


def qwen3(config: HFConfig, max_length: int | None) -> Decoder:
    return Decoder(like_qwen3(config, max_length), Names())


ARCHITECTURES = {"Qwen2ForCausalLM": qwen2, "Qwen3ForCausalLM": qwen3}
