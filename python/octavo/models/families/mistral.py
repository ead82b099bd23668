"""Mistral: Llama with a sliding window. Ministral 3 scales up the queries of late positions, and
Mistral 3 puts Pixtral's tower before either.
"""

from functools import partial
from typing import Any

from octavo.layers.query_scale import QueryScale
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.attention import Attention, ScaledQueryAttention
from octavo.models.blocks.transformer import MakeMixer
from octavo.models.config.hf import HFConfig, rope_parameters_of, unsupported, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.models.vision.decoder import LLAVA_NAMES, VisionLanguageModel
from octavo.models.vision.pixtral import PixtralTower

_DECODERS = "mistral", "ministral", "ministral3"


def mistral(config: HFConfig, max_length: int | None) -> Decoder:
    a = like_llama(config, max_length, windows=windows_of(config))
    return Decoder(a, Names(), mixer=_attention(config, a))


def mistral3(config: HFConfig, max_length: int | None) -> Decoder:
    text = config.text_config
    if text.model_type not in _DECODERS:
        raise unsupported("the language model", text.model_type, ", ".join(_DECODERS))
    # Published configs leave the outer setting out, and its default ties. Their files then decide.
    tied = config.tie_word_embeddings and text.tie_word_embeddings
    a = like_llama(text, max_length, windows=windows_of(text), tied_head=tied)
    model = VisionLanguageModel(a, LLAVA_NAMES, PixtralTower(config), mixer=_attention(text, a))
    if config.tie_word_embeddings and not tied:
        model.stand_in = f"{LLAVA_NAMES.head}.weight", f"{model.embedding.names[0]}.weight"
    return model


def _attention(config: HFConfig, a: Architecture) -> MakeMixer:
    if config.model_type != "ministral3":
        return Attention
    parameters = rope_parameters_of(config)
    beta = parameters.get("llama_4_scaling_beta")
    period: Any = parameters.get("original_max_position_embeddings")
    if beta and not (isinstance(period, int) and period > 0):
        raise unsupported("original_max_position_embeddings", period, "a positive number")
    if not beta or a.max_length <= period:
        return Attention
    return partial(ScaledQueryAttention, scale=QueryScale(beta, period, a.max_length))


ARCHITECTURES = {
    "MistralForCausalLM": mistral,
    "Ministral3ForCausalLM": mistral,
    "Mistral3ForConditionalGeneration": mistral3,
}
