"""The towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5."""

from dataclasses import replace
from typing import Any

import torch

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import mlp
from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.projectors.common import (
    Projected,
    plain_mlp,
    preprocessor,
    tower_of,
    tower_sizes,
    wrapping,
)
from octavo.weights.gguf.tables import Table, Translation

_OUTER: Table = {
    # The kernel spans two frames, and is stored as one for each.
    ("v.patch_embd.weight", "v.patch_embd.weight.1"): (
        "patch_embed.proj.weight",
        undo.on_floats(lambda frames: torch.stack(frames.chunk(2), dim=2)),
    ),
    "v.patch_embd.bias": "patch_embed.proj.bias",
}
_BLOCK = {
    ("attn_q", "attn_k", "attn_v"): "attn.qkv",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln1": "norm1",
    "ln2": "norm2",
}
QWEN3_WRAPPERS = {
    "qwen3vl": ("qwen3_vl", "Qwen3VLForConditionalGeneration"),
    "qwen3vlmoe": ("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration"),
    "qwen35": ("qwen3_5", "Qwen3_5ForConditionalGeneration"),
    "qwen35moe": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
}


def qwen2_5(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    period, depth = projector["clip.vision.n_wa_pattern"], projector["clip.vision.block_count"]
    vision = {
        "window_size": projector.get("clip.vision.window_size", 112),
        "fullatt_block_indexes": list(range(period - 1, depth, period)),
    }
    outer = {"v.post_ln": "merger.ln_q", "mm.0": "merger.mlp.0", "mm.2": "merger.mlp.2"}
    block = mlp() | plain_mlp(projector, "mlp.up_proj", "mlp.down_proj")
    kind = "qwen2_5_vl", "Qwen2_5_VLForConditionalGeneration"
    return _qwen(file, text, projector, kind, vision, outer, block, fewest=4)


def qwen3(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    taps = [
        i for i, is_tap in enumerate(projector.get("clip.vision.is_deepstack_layers", [])) if is_tap
    ]
    vision = {
        "num_position_embeddings": projector.shape("v.position_embd.weight")[0],
        "deepstack_visual_indexes": taps,
    }
    outer = {
        "v.position_embd": "pos_embed",
        "v.post_ln": "merger.norm",
        "mm.0": "merger.linear_fc1",
        "mm.2": "merger.linear_fc2",
    }
    for i, tap in enumerate(taps):
        for stored, own in ("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"):
            outer[f"v.deepstack.{tap}.{stored}"] = f"deepstack_merger_list.{i}.{own}"
    block = plain_mlp(projector, "mlp.linear_fc1", "mlp.linear_fc2")
    kind = QWEN3_WRAPPERS[file.architecture]
    return _qwen(file, text, projector, kind, vision, outer, block, fewest=64)


def _qwen(
    file: GgufFile,
    text: Translation,
    projector: GgufFile,
    kind: tuple[str, str],
    vision: dict[str, Any],
    outer: Table,
    block: Table,
    fewest: int,
) -> Projected:
    """`fewest` is the number of embeddings to which a small picture is scaled up."""
    sizes, merge = tower_sizes(projector), projector.get("clip.vision.spatial_merge_size", 2)
    patch = sizes["patch_size"]
    vision = vision | {
        "depth": sizes["num_hidden_layers"],
        "num_heads": sizes["num_attention_heads"],
        "out_hidden_size": text.config["hidden_size"],
        "spatial_merge_size": merge,
        **{key: sizes[key] for key in ("hidden_size", "intermediate_size", "patch_size")},
    }
    rope = text.config["rope_parameters"] | {"mrope_section": file[".rope.dimension_sections"][:3]}
    inner = {"model_type": f"{kind[0]}_text", "rope_parameters": rope}
    config = wrapping(text.config | inner, *kind) | {
        "vision_config": vision,
        "image_token_id": file.token("<|image_pad|>"),
    }
    square = (patch * merge) ** 2
    pixels = {
        "shortest_edge": projector.get("clip.vision.image_min_pixels", fewest * square),
        "longest_edge": projector.get("clip.vision.image_max_pixels", 16384 * square),
    }
    processor = preprocessor(projector, "Qwen2VL", size=pixels, patch_size=patch, merge_size=merge)
    tower = tower_of(processor, {**_OUTER, **outer}, {**_BLOCK, **block}, "visual.", "blocks")
    return Projected(replace(text, config=config), tower)
