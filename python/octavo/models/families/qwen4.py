"""Qwen4: Qwen3.5's mixers and experts on gated residual streams, with embeddings of n-grams, and
an indexer that chooses what attention sees.
"""

from dataclasses import replace
from functools import partial

from octavo.models.blocks.builder import by_layer_type
from octavo.models.blocks.delta_net import GatedDeltaNet
from octavo.models.blocks.gated_streams import GatedStreamBlock, StreamReader, StreamSpec
from octavo.models.blocks.mean_indexer import IndexedGatedAttention, MeanIndexerSpec
from octavo.models.blocks.ngrams import NgramSpec
from octavo.models.config.hf import HFConfig, unsupported
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.qwen4 import Qwen4Head
from octavo.models.families.qwen_hybrid import delta_net_of, like_qwen3_5, names_of
from octavo.models.families.qwen_moe import with_shared_expert
from octavo.models.multi_stream import MultiStreamDecoder
from octavo.models.vision.qwen import Qwen3Tower

# Leftovers of training, which some checkpoints hold.
_UNUSED = r"|\.hashstats_\w+$|\.token_lookup$|hyper_connection_mixer\.block_inject_weight\."


def qwen4_moe(config: HFConfig, max_length: int | None) -> Decoder:
    text, a, names = config.get_text_config(), like_qwen3_5(config, max_length), names_of(config)
    names = replace(names, final_norm="", ignored=names.ignored + _UNUSED)
    streams = StreamSpec(text.hc_count, text.hc_lowrank, _ngrams(text))
    delta_net = delta_net_of(text, output_gate=text.output_gate_type or text.hidden_act)
    attention = {"indexed_attention": partial(IndexedGatedAttention, spec=_indexer(text))}
    mixers = {**attention, "linear_attention": partial(GatedDeltaNet, spec=delta_net)}
    mlp = partial(with_shared_expert, config=text, renormalize=text.norm_topk_prob)
    model = MultiStreamDecoder(
        a,
        names,
        None if text is config else Qwen3Tower(config, a.max_length),
        streams=streams.streams,
        collapse=StreamReader(names.base + "hyper_connection_mixer", a, streams),
        block=partial(GatedStreamBlock, spec=streams),
        mixer=by_layer_type(text.layer_types, mixers),
        mlp=mlp,
    )
    if kinds := _drafting_layers(text):
        plain, mixer = replace(streams, ngrams=None), by_layer_type(kinds, attention)
        block = partial(GatedStreamBlock, mixer=mixer, mlp=mlp, spec=plain)
        model.own_head = partial(Qwen4Head, block=block, spec=plain)
    return model


def _drafting_layers(text: HFConfig) -> list[str]:
    """The types of the MTP head's layers. A qwen4_exp config only says how many there are."""
    if getattr(text, "num_mtp_layers", None):
        return text.mtp_layer_types
    return ["indexed_attention"] * (getattr(text, "mtp_num_hidden_layers", 0) or 0)


def _indexer(text: HFConfig) -> MeanIndexerSpec:
    if text.indexer_n_heads is None:
        raise unsupported("indexer_n_heads", None, "a positive number")
    return MeanIndexerSpec(
        heads=text.indexer_n_heads,
        head_size=text.indexer_head_dim,
        ratio=text.indexer_compress_ratio,
        budget=text.indexer_budget,
    )


def _ngrams(text: HFConfig) -> NgramSpec | None:
    if not text.ple_layer_ids:
        return None
    end = text.eos_token_id
    return NgramSpec(
        layers=tuple(number - 1 for number in text.ple_layer_ids),
        longest=text.ngram_size,
        heads_per_length=text.heads_per_ngram,
        width=text.ple_embed_dim,
        least_rows=text.ngram_vocab_size_base,
        row_multiple=text.make_ngram_vocab_size_divisible_by,
        boundary=end[0] if isinstance(end, list) else end,
        kernel_size=text.ple_conv_kernel_size,
        stored=getattr(text, "ple_embedding_dtype", None),
    )


ARCHITECTURES = {
    "Qwen4MoeForCausalLM": qwen4_moe,
    "Qwen4MoeForConditionalGeneration": qwen4_moe,
    "Qwen4ExpForCausalLM": qwen4_moe,
    "Qwen4ExpForConditionalGeneration": qwen4_moe,
}
