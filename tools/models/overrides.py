"""Settings without which a model type's shrunken defaults do not make a model."""

from typing import Any

_HEADS = {"head_dim": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_expand": 2, "hidden_size": 64}
_GLM_ROPE = {"rope_parameters": {"partial_rotary_factor": 0.5}}
_GLM = {"text_config": _GLM_ROPE}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
_COMPASS = {
    "rope_parameters": {
        kind: {"rope_type": "default", "rope_theta": 1e4}
        for kind in ("full_attention", "sliding_attention")
    }
}
_QWEN_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256}
_QWEN_INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}}
_TOKENS = {"vocabulary_map": {"<image>": 300, "IMGIMGA": 301}}

OVERRIDES: dict[str, dict[str, Any]] = {
    "apertus1p5": {
        "image_token_offset": 64,
        "audio_token_offset": 192,
        "audio_config": {"codebook_dim": 64},
        "vision_config": {"base_channels": 32},
    },
    "blt": {
        f"{part}_config": {"head_dim": None} for part in ("encoder", "decoder", "patcher", "global")
    },
    "chameleon": _TOKENS,
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": _EXPERTS | {"mlp_layer_types": ["dense", *["sparse"] * 2]}},
    "deepseek_v2": _EXPERTS,
    "diffusion_gemma": {
        "text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    },
    "dory": {
        "num_hidden_layers": 6,  # It counts attention and MLP apart.
        "layer_types": ["full_attention", "mlp"] * 3,
        **{f"n_{part}_layers": 2 for part in ("input", "recurrent", "output")},
    },
    "dots1": _EXPERTS,
    "emu3": _TOKENS | {"vq_config": {"base_channels": 32, "latent_channels": 4}},
    "gemma3": {"mm_tokens_per_image": 49},
    "gemma4_assistant": {
        "text_config": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    "glm46v": _GLM,
    "glm4v": _GLM,
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "glm5_next": {"text_config": {"index_kpool": 4}, "vision_config": {"out_hidden_size": 256}},
    "glmga": _GLM,
    "granite4_vision": {"deepstack_layer_map": [[1, 0]], "downsample_rate": "1/2"},
    "granite_docling": {"vision_config": {"out_hidden_size": 256}},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention", "mamba"]},
    "helium": {"hidden_size": 512},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "hunyuan_vl": {"text_config": _HEADS | {"rope_parameters": {"mrope_section": [4] * 4}}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "ministral": _HEADS,
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_vl": {"vision_config": {"out_hidden_size": 512}},
    "qwen3_omni_moe_thinker": {"text_config": {"head_dim": 128}},
    "qwen4_exp": {"text_config": _QWEN_INDEXER},
    "qwen4_exp_text": _QWEN_INDEXER,
    "reformer": {"is_decoder": True},
    "step3p7": {"text_config": {"sliding_window": 11}},
    "xmod": {"default_language": "en_XX", "is_decoder": True},
}
"""They replace what shrinking leaves, and are merged into nested settings."""

OVERRIDES |= {
    name: {"is_decoder": True}
    for name in (
        *("bert", "bert-generation", "camembert", "data2vec-text", "electra", "ernie", "roberta"),
        *("roberta-prelayernorm", "roc_bert", "xlm-roberta", "xlm-roberta-xl"),
    )
}

PUBLISHED_AS = {
    "exaone": "ExaoneForCausalLM",
    "internlm3": "InternLM3ForCausalLM",
    "iquestcoder": "IQuestCoderForCausalLM",
    "shieldgemma2": "ShieldGemma2ForImageClassification",
}
"""The architecture in a type's checkpoints, where transformers generates with another family's."""
