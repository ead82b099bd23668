"""DeepSeek-V4: attention to a window and to pooled entries, four residual streams, and experts."""

from dataclasses import replace
from functools import partial

from octavo.layers.hyper_connection import HyperHead
from octavo.layers.rotary import RotarySpec, make_rotary
from octavo.models.architecture import Names
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.compressed import CompressedAttention, CompressedSpec, IndexSpec
from octavo.models.blocks.deepseek_moe import shared_experts
from octavo.models.blocks.experts import STACKED_EXPERTS, MoESpec
from octavo.models.blocks.hyper import HYPER_NAMES, hyper_spec
from octavo.models.blocks.mlp import clamp_of
from octavo.models.blocks.softplus_moe import SoftplusMLP, TokenRoutedBlock
from octavo.models.config.hf import (
    SLIDING,
    HFConfig,
    refuse_settings,
    require_settings,
    unsupported,
)
from octavo.models.config.rope import rotary_of
from octavo.models.draft_heads.deepseek_v4 import StreamsHead
from octavo.models.llama import like_llama
from octavo.models.multi_stream import MultiStreamDecoder

_INDEXED = "compressed_sparse_attention"
_ONLY_VALUES = {"scoring_func": "sqrtsoftplus", "norm_topk_prob": True, "hidden_act": "silu"}
_POSITIVE = ["sliding_window", "q_lora_rank", "o_groups", "o_lora_rank", "index_n_heads"]
_POSITIVE += ["index_topk", "n_shared_experts"]

_PUBLISHED_MODULES = {
    "attn": "self_attn",
    "attn_norm": "input_layernorm",
    "ffn": "mlp",
    "ffn_norm": "post_attention_layernorm",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "q_norm": "q_a_norm",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_NAMES = Names(
    ignored=rf"{Names.ignored}|^(model\.)?mtp\.",
    respelled={
        **{rf"\.{old}\.": f".{new}." for old, new in _PUBLISHED_MODULES.items()},
        r"^(model\.)?embed\.": "model.embed_tokens.",
        r"^head\.": "lm_head.",
        r"^(model\.)?hc_head_": "model.hc_head.hc_",
        r"^(model\.)?mtp\.(?=\d)": "mtp.layers.",
        r"\.emb\.tok_emb\.": ".embed_tokens.",
        r"self_attn\.indexer\.(compressor\.)?": "self_attn.compressor.indexer.",
        r"indexer\.weights_proj\.": "indexer.scorer.weights_proj.",
        r"(self_attn|compressor|indexer)\.norm\.": r"\1.kv_norm.",
        r"\.attn_sink$": ".sinks",
        r"\.ape$": ".position_bias",
        r"\.gate\.bias$": ".gate.e_score_correction_bias",
        r"_proj\.scale$": "_proj.weight_scale_inv",
        **HYPER_NAMES,
        **STACKED_EXPERTS,
    },
)


def deepseek_v4(config: HFConfig, max_length: int | None) -> MultiStreamDecoder:
    _check(config)
    kinds, spec = config.layer_types, hyper_spec(config)
    a = like_llama(
        config,
        max_length,
        # Every layer has a window. Those that have nothing else rotate in another way.
        windows=[config.sliding_window * (kind == SLIDING) for kind in kinds],
        rotary=_rotary(config, max_length, "compress"),
        window_rotary=_rotary(config, max_length, "main"),
        intermediate_size=config.moe_intermediate_size * config.n_shared_experts,
        mlp_bias=config.mlp_bias,
    )
    model = MultiStreamDecoder(
        a,
        _NAMES,
        streams=spec.streams,
        collapse=HyperHead("model.hc_head.hc_", a.hidden_size, spec),
        block=partial(TokenRoutedBlock, spec=spec),
        mixer=lambda builder: _attention(builder, config, kinds[builder.layer]),
        mlp=lambda builder: _experts(builder, config, config.mlp_layer_types[builder.layer]),
    )
    if config.num_nextn_predict_layers:
        model.own_head = partial(StreamsHead, block=partial(_head_block, config=config), spec=spec)
    return model


def _head_block(builder: BlockBuilder, config: HFConfig) -> TokenRoutedBlock:
    """The draft head's one block, which has only a window."""
    a = builder.architecture
    rotary = make_rotary(a.window_rotary, a.max_length) if a.window_rotary else None
    return TokenRoutedBlock(
        replace(builder, rotary=rotary),
        partial(_attention, config=config, kind=SLIDING),
        partial(_experts, config=config, kind="moe"),
        hyper_spec(config),
    )


def _attention(builder: BlockBuilder, config: HFConfig, kind: str) -> CompressedAttention:
    spec = CompressedSpec(
        window=config.sliding_window,
        query_rank=config.q_lora_rank,
        groups=config.o_groups,
        output_rank=config.o_lora_rank,
    )
    if kind != SLIDING:
        if (ratio := config.compress_rates.get(kind, 0)) < 2:
            raise unsupported("compress_rates", config.compress_rates, f"2 or more for {kind}")
        index = IndexSpec(config.index_n_heads, config.index_head_dim, config.index_topk)
        spec = replace(spec, ratio=ratio, index=index if kind == _INDEXED else None)
    return CompressedAttention(builder, spec)


def _experts(builder: BlockBuilder, config: HFConfig, kind: str) -> SoftplusMLP:
    clamp = clamp_of(config)
    sizes = config.n_routed_experts, config.num_experts_per_tok, config.moe_intermediate_size
    moe = MoESpec(*sizes, clamp=clamp)
    shared = shared_experts(builder, builder.architecture.intermediate_size, clamp)
    return SoftplusMLP(builder, moe, shared, config.routed_scaling_factor, kind == "hash_moe")


def _rotary(config: HFConfig, max_length: int | None, label: str) -> RotarySpec:
    rotary = rotary_of(config, max_length, label, partial=True)
    if rotary.by_length:
        kind = config.rope_parameters[label]["rope_type"]
        raise unsupported("rope_type", kind, f"default or yarn, for {config.model_type}")
    turned, most = 2 * len(rotary.frequencies), min(config.head_dim, config.index_head_dim)
    if not 0 < turned <= most:
        raise unsupported("qk_rope_head_dim", turned, f"2 to the {most} channels of a head")
    return rotary


def _check(config: HFConfig) -> None:
    refuse_settings(config, "vision_n_layers")
    if not getattr(config, "is_causal", True):
        raise unsupported("is_causal", False, f"true, for {config.model_type}")
    require_settings(config, _ONLY_VALUES)
    for name in _POSITIVE:
        if not (value := getattr(config, name)) > 0:
            raise unsupported(name, value, "a positive number")
    if (heads := config.num_attention_heads) % config.o_groups:
        raise unsupported("o_groups", config.o_groups, f"equal groups of the {heads} heads")


ARCHITECTURES = {"DeepseekV4ForCausalLM": deepseek_v4}
