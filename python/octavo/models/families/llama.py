"""Llama, whose names are the defaults and whose design most later families vary."""

from octavo.models.architecture import Names, biases
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama


def llama(config: HFConfig, max_length: int | None) -> Decoder:
    architecture = like_llama(config, max_length, **biases(config.attention_bias, config.mlp_bias))
    return Decoder(architecture, Names())


ARCHITECTURES = {"LlamaForCausalLM": llama}
