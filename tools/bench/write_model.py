#!/usr/bin/env python
"""Write a model with random weights, for peers.py: a few layers of a real model's shapes.

It has SmolLM2's tokenizer, which llama.cpp's converter knows.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import decoders
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOWED, FULL = "sliding_attention", "full_attention"
# A shape's name is its model type, unless it states another.
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3_5_text": {  # After Qwen3.5-0.8B
        "layer_types": 3 * ["linear_attention"] + ["full_attention"],
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "granitemoehybrid": {  # After Granite 4.0 H 350M
        "layer_types": 7 * ["mamba"] + ["attention"],
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
    },
    "lfm2": {  # After LFM2-350M
        "layer_types": ["conv", "conv", "full_attention", "conv", "full_attention"],
        "hidden_size": 1024,
        "intermediate_size": 4608,
        "block_auto_adjust_ff_dim": False,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    },
    "gemma4-small": {  # After Gemma 4 E2B, in which 20 of 35 layers share keys and values
        "model_type": "gemma4_text",
        "layer_types": [*3 * [WINDOWED], FULL, *3 * [WINDOWED], FULL],
        "num_kv_shared_layers": 4,
        "use_double_wide_mlp": True,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "vocab_size_per_layer_input": 49152,
        "final_logit_softcapping": 30.0,
    },
    "gemma4-dense": {  # After Gemma 4 12B
        "model_type": "gemma4_text",
        "layer_types": [WINDOWED, FULL],
        "sliding_window": 1024,
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    },
    "deepseek_v3": {  # After Moonlight-16B-A3B, which has 64 experts
        "layer_types": 3 * [FULL],
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 12,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
        "tie_word_embeddings": False,
    },
    "gpt_oss": {  # After gpt-oss-20b, which has 32 experts
        "layer_types": 2 * [WINDOWED, FULL],
        "num_local_experts": 12,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "mxfp4"},
    },
}


def save_with_mxfp4_experts(config: Any, folder: Path) -> None:
    """Random blocks take the place of the experts, which are never made as floats."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {}
    for name, parameter in model.named_parameters():
        if name.endswith("_proj"):
            experts, columns, rows = parameter.shape
            shape = experts, rows, columns // 32
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(118, 121, shape, dtype=torch.uint8)
        else:
            tensors[name] = (0.02 * torch.randn(parameter.shape) + ("norm" in name)).bfloat16()
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    a = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    defaults = {"max_position_embeddings": 16384, "tie_word_embeddings": True}
    shapes = {"model_type": a.family} | defaults | SHAPES[a.family]
    config = AutoConfig.for_model(
        num_hidden_layers=len(shapes["layer_types"]),
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        **shapes,
    )
    torch.manual_seed(0)
    if "quantization_config" in shapes:
        save_with_mxfp4_experts(config, a.folder)
    else:
        AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(a.folder)
    # transformers renames Granite's layer types, and the converter knows only the published names.
    file = a.folder / "config.json"
    saved = json.loads(file.read_text()) | {"layer_types": shapes["layer_types"]}
    file.write_text(json.dumps(saved, indent=2))
    if config.model_type == "gemma4_text":  # The converter takes no other kind of tokenizer for it.
        pipeline = tokenizer.backend_tokenizer
        pipeline.model.byte_fallback, pipeline.decoder = True, decoders.Sequence([pipeline.decoder])
    tokenizer.save_pretrained(a.folder)
    print(
        f"{(a.folder / 'model.safetensors').stat().st_size / 1e6:.0f} MB of weights in {a.folder}"
    )


if __name__ == "__main__":
    main()
