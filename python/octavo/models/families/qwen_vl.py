"""Qwen2.5-VL and Qwen3-VL: Qwen's decoders, with rotary positions that follow an image's grid."""

from octavo.models.architecture import WRAPPED_TEXT_MODEL, Names, biases
from octavo.models.blocks.experts import STACKED_EXPERTS
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import MakeMLP
from octavo.models.config.hf import HFConfig, windows_of
from octavo.models.config.rope import in_sections, interleaved, rotary_of
from octavo.models.families.qwen_moe import sparse_mlp
from octavo.models.llama import like_llama
from octavo.models.vision.decoder import VisionLanguageModel
from octavo.models.vision.qwen import RESPELLED, Qwen3Tower, Qwen25Tower

_NAMES = Names(respelled=STACKED_EXPERTS | WRAPPED_TEXT_MODEL | RESPELLED)


def qwen2_5_vl(config: HFConfig, max_length: int | None) -> VisionLanguageModel:
    text = config.text_config
    a = like_llama(
        text,
        max_length,
        tied_head=config.tie_word_embeddings,
        rotary=in_sections(rotary_of(text, max_length), text, (16, 24, 24)),
        windows=windows_of(text),
        qkv_bias=True,
    )
    return VisionLanguageModel(a, _NAMES, Qwen25Tower(config, a.max_length))


def qwen3_vl(config: HFConfig, max_length: int | None, mlp: MakeMLP = MLP) -> VisionLanguageModel:
    text = config.text_config
    a = like_llama(
        text,
        max_length,
        tied_head=config.tie_word_embeddings,
        rotary=interleaved(rotary_of(text, max_length), text, (24, 20, 20)),
        head_norms=True,
        **biases(text.attention_bias, mlp=False),
    )
    return VisionLanguageModel(a, _NAMES, Qwen3Tower(config, a.max_length), mlp=mlp)


def qwen3_vl_moe(config: HFConfig, max_length: int | None) -> VisionLanguageModel:
    mlp = sparse_mlp(config.text_config, shared=False, renormalize=True)
    return qwen3_vl(config, max_length, mlp)


ARCHITECTURES = {
    "Qwen2_5_VLForConditionalGeneration": qwen2_5_vl,
    "Qwen3VLForConditionalGeneration": qwen3_vl,
    "Qwen3VLMoeForConditionalGeneration": qwen3_vl_moe,
}
