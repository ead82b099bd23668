"""Granite: Llama with multipliers on its embeddings, attention, branches and logits."""

from typing import Any

from octavo.layers.norm import NormSpec
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama


def like_granite(config: HFConfig, max_length: int | None, **overrides: Any) -> Architecture:
    return like_llama(
        config,
        max_length,
        norm=NormSpec(config.rms_norm_eps, branch_scale=config.residual_multiplier),
        embedding_scale=config.embedding_multiplier,
        attention_scale=config.attention_multiplier,
        logit_divisor=config.logits_scaling,
        **biases(config.attention_bias, getattr(config, "mlp_bias", False)),
        **overrides,
    )


def granite(config: HFConfig, max_length: int | None) -> Decoder:
    return Decoder(like_granite(config, max_length), Names())


ARCHITECTURES = {"GraniteForCausalLM": granite}
