"""Muse Glimmer: sandwich blocks with gated attention, of which only the windowed ones rotate."""

from dataclasses import replace
from functools import partial

from octavo.layers.norm import NormSpec
from octavo.models.architecture import WRAPPED_TEXT_MODEL, Names, biases
from octavo.models.blocks.attention import GateFirstAttention
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.transformer import SandwichBlock
from octavo.models.config.hf import HFConfig, activation_of, head_size_of, unsupported, windows_of
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.models.vision.decoder import VisionLanguageModel
from octavo.models.vision.muse import MuseTower

NAMES = Names(
    qkv=("self_attn.gate_proj", *Names.qkv),
    mlp_norm="pre_feedforward_layernorm",
    unbiased=("self_attn.gate_proj",),
    respelled=WRAPPED_TEXT_MODEL,
)


def muse(config: HFConfig, max_length: int | None) -> Decoder:
    text = config.get_text_config()
    plain = NormSpec(text.rms_norm_eps)
    weightless = replace(plain, weight=False)
    if len(thetas := text.layer_rope_theta) != text.num_hidden_layers:
        raise unsupported("layer_rope_theta", thetas, "a number for each layer")
    a = like_llama(
        text,
        max_length,
        tied_head=getattr(config, "tie_word_embeddings", False),
        norm=replace(plain, weight_offset=1),
        embedding_norm=weightless,
        final_norm=plain,
        activation=activation_of(text.hidden_activation),
        windows=windows_of(text),
        head_norms=True,
        attention_scale=text.qk_scale_factor * head_size_of(text) ** -0.5,
        logit_divisor=1 / text.output_multiplier,
        logit_cap=text.final_logit_softcapping,
        **biases(text.attention_bias, mlp=False),
    )

    def attention(builder: BlockBuilder) -> GateFirstAttention:
        # As in transformers, a layer's theta only says whether it rotates.
        builder = builder if thetas[builder.layer] else replace(builder, rotary=None)
        return GateFirstAttention(builder.with_architecture(norm=weightless))

    block = partial(SandwichBlock, after=replace(a.norm, eps=text.post_norm_eps))
    tower = None if text is config else MuseTower(config)
    return VisionLanguageModel(a, NAMES, tower, block=block, mixer=attention)


ARCHITECTURES = {"MuseGlimmerForConditionalGeneration": muse}
