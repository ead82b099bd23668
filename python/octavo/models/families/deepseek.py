"""DeepSeek-V3 and R1, and the models of their design: Kimi K2, Moonlight and GLM-4.7-Flash."""

from functools import partial
from typing import Any

from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.deepseek_moe import deepseek_mlp, deepseek_names
from octavo.models.blocks.latent import LatentAttention, LatentSpec
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import with_head_past_the_last
from octavo.models.llama import like_llama


def deepseek_v3(config: HFConfig, max_length: int | None) -> Decoder:
    a, names, branches = deepseek_parts(config, max_length)
    return with_head_past_the_last(Decoder(a, names, **branches), config, **branches)


def deepseek_parts(
    config: HFConfig, max_length: int | None
) -> tuple[Architecture, Names, dict[str, Any]]:
    """The arguments of the family's `Decoder`, for one that wraps it."""
    mixer = partial(LatentAttention, spec=LatentSpec.of(config))
    branches = {"mixer": mixer, "mlp": deepseek_mlp(config)}
    return like_llama(config, max_length), deepseek_names(config), branches


ARCHITECTURES = {"DeepseekV3ForCausalLM": deepseek_v3, "Glm4MoeLiteForCausalLM": deepseek_v3}
