"""GLM-4.5 to 4.7: DeepSeek's experts, behind grouped-query attention in which half a head turns."""

from octavo.models.blocks.attention import Attention
from octavo.models.blocks.deepseek_moe import deepseek_mlp, deepseek_names
from octavo.models.config.hf import HFConfig
from octavo.models.config.rope import rotary_of
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import with_head_past_the_last
from octavo.models.llama import like_llama


def glm4_moe(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_llama(
        config,
        max_length,
        rotary=rotary_of(config, max_length, partial=True),
        head_norms=config.use_qk_norm,
        qkv_bias=config.attention_bias,
    )
    model = Decoder(a, deepseek_names(config), mlp=(mlp := deepseek_mlp(config)))
    return with_head_past_the_last(model, config, mixer=Attention, mlp=mlp)


ARCHITECTURES = {"Glm4MoeForCausalLM": glm4_moe}
