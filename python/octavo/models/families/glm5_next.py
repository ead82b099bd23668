"""GLM-5.3-Flash: KDA in most blocks, sparse latent attention in the others, and four streams.

Nothing in the decoder has rotary positions, and every SwiGLU is clamped.
"""

from dataclasses import replace
from functools import partial

from octavo.layers.hyper_connection import HyperHead
from octavo.models.architecture import WRAPPED_TEXT_MODEL
from octavo.models.blocks.builder import by_layer_type
from octavo.models.blocks.deepseek_moe import deepseek_mlp, deepseek_names
from octavo.models.blocks.hyper import HYPER_NAMES, HyperBlock, hyper_spec
from octavo.models.blocks.kda import KDA_NAMES, KDASpec, KimiDeltaAttention
from octavo.models.blocks.latent import LatentSpec
from octavo.models.blocks.mlp import clamp_of
from octavo.models.blocks.pooled_indexer import POOLED_INDEXER_NAMES, PooledIndexer
from octavo.models.blocks.sparse_latent import sparse_latent_attention, without_unused_indexers
from octavo.models.blocks.transformer import MakeMixer
from octavo.models.config.hf import HFConfig, unsupported
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import with_head_past_the_last
from octavo.models.llama import like_llama
from octavo.models.multi_stream import MultiStreamDecoder
from octavo.models.vision.glm import GlmTower
from octavo.models.vision.qwen import RESPELLED

_RESPELLED = WRAPPED_TEXT_MODEL | RESPELLED | HYPER_NAMES | KDA_NAMES | POOLED_INDEXER_NAMES


def glm5_next(config: HFConfig, max_length: int | None, tower: bool = True) -> Decoder:
    text = config.get_text_config()
    a = like_llama(text, max_length, tied_head=config.tie_word_embeddings, rotary=None)
    names, spec = without_unused_indexers(deepseek_names(text), text), hyper_spec(text)
    names = replace(names, respelled={**names.respelled, **_RESPELLED})
    if not tower:
        names = replace(names, ignored=f"{names.ignored}|{GlmTower.tensors}")
    attention, mlp = _attention(text), deepseek_mlp(text, clamp_of(text))
    mixers = {"linear_attention": _kda(text), "indexed_attention": attention}
    model = MultiStreamDecoder(
        a,
        names,
        GlmTower(config, a.max_length) if tower else None,
        streams=spec.streams,
        collapse=HyperHead("", a.hidden_size, spec),
        block=partial(HyperBlock, spec=spec),
        mixer=by_layer_type(text.layer_types, mixers),
        mlp=mlp,
    )
    # The head has a single stream, and starts from the states after the final norm.
    return with_head_past_the_last(model, text, mixer=attention, mlp=mlp)


def glm5_next_text(config: HFConfig, max_length: int | None) -> Decoder:
    return glm5_next(config, max_length, tower=False)


def _kda(config: HFConfig) -> MakeMixer:
    if (bound := config.linear_lower_bound) is not None and not bound < 0:
        raise unsupported("linear_lower_bound", bound, "a negative number, or null")
    spec = KDASpec(
        heads=config.linear_num_heads,
        head_size=config.linear_head_dim,
        kernel_size=config.linear_conv_kernel_dim,
        lower_bound=float(bound or 0),
    )
    return partial(KimiDeltaAttention, spec=spec)


def _attention(config: HFConfig) -> MakeMixer:
    spec = LatentSpec.of(config, eps=config.rms_norm_eps)
    return sparse_latent_attention(config, spec, partial(PooledIndexer, config=config))


ARCHITECTURES = {
    "Glm5NextForCausalLM": glm5_next_text,
    "Glm5NextForConditionalGeneration": glm5_next,
}
