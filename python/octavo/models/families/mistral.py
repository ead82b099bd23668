"""Mistral: Llama with a sliding window."""

from octavo.models.architecture import Names
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama


def mistral(config: HFConfig, max_length: int | None) -> Decoder:
    return Decoder(like_llama(config, max_length, windows=windows_of(config)), Names())


ARCHITECTURES = {"MistralForCausalLM": mistral}
