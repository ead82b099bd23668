"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3's design, with an indexer that makes attention sparse."""

from functools import partial
from typing import Any

from octavo.models.blocks.deepseek_moe import deepseek_mlp, deepseek_names
from octavo.models.blocks.latent import LatentSpec
from octavo.models.blocks.sparse_latent import (
    TokenIndexer,
    sparse_latent_attention,
    without_unused_indexers,
)
from octavo.models.config.hf import HFConfig
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import with_head_past_the_last
from octavo.models.llama import like_llama


def deepseek_v32(config: HFConfig, max_length: int | None) -> Decoder:
    return _decoder(config, max_length, interleaved=False)


def glm_moe_dsa(config: HFConfig, max_length: int | None) -> Decoder:
    return _decoder(config, max_length, interleaved=True)


def _decoder(config: HFConfig, max_length: int | None, interleaved: bool) -> Decoder:
    """`interleaved` says whether the family's indexer rotates neighbouring channels together."""
    interleaved = getattr(config, "indexer_rope_interleave", interleaved)
    indexer = partial(TokenIndexer, config=config, interleaved=interleaved)
    branches: dict[str, Any] = {
        "mixer": sparse_latent_attention(config, LatentSpec.of(config), indexer),
        "mlp": deepseek_mlp(config),
    }
    names = without_unused_indexers(deepseek_names(config), config)
    model = Decoder(like_llama(config, max_length), names, **branches)
    return with_head_past_the_last(model, config, **branches)


ARCHITECTURES = {"DeepseekV32ForCausalLM": deepseek_v32, "GlmMoeDsaForCausalLM": glm_moe_dsa}
