"""The towers that descend from CLIP's: those of LLaVA, Idefics3, Gemma 3 and Mistral 3."""

from dataclasses import replace
from typing import Any

import torch

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import mlp, paired_attention
from octavo.weights.gguf.errors import GgufError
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

_PROJECTOR = "multi_modal_projector."
_CLIP_OUTER = {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.class_embd": "embeddings.class_embedding",
    "v.pre_ln": "pre_layrnorm",
    "v.post_ln": "post_layernorm",
}
_CLIP_BLOCK = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
}


def llava(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    if projector.get("clip.vision.image_grid_pinpoints") or not projector.has("v.class_embd"):
        raise GgufError(f"{projector} is for a later LLaVA than 1.5, which Octavo does not run")
    activation = "gelu" if projector.get("clip.use_gelu") else "quick_gelu"
    config = wrapping(text.config, "llava", "LlavaForConditionalGeneration") | {
        "vision_config": tower_sizes(projector)
        | {"model_type": "clip_vision_model", "hidden_act": activation},
        "vision_feature_layer": -1,  # The file lacks the blocks after it.
        "image_token_index": file.token("<image>"),
    }
    side = projector["clip.vision.image_size"]
    processor = preprocessor(projector, "CLIP", size={"shortest_edge": side}, crop_size=side)
    more = {"mm.0": _PROJECTOR + "linear_1", "mm.2": _PROJECTOR + "linear_2"}
    return Projected(_like_llava(text, config), _clip(projector, processor, "vision_tower.", more))


def idefics3(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    config = wrapping(text.config, "idefics3", "Idefics3ForConditionalGeneration") | {
        "vision_config": tower_sizes(projector),
        "scale_factor": projector["clip.vision.projector.scale_factor"],
        "image_token_id": file.token("<image>"),
        "pad_token_id": None,
    }
    side = projector["clip.vision.image_size"]
    sizes = {
        "size": {"longest_edge": projector.get("clip.vision.preproc_image_size", 4 * side)},
        "max_image_size": {"longest_edge": side},
    }
    more = {"mm.model.fc": "model.connector.modality_projection.proj"}
    tower = _clip(
        projector, preprocessor(projector, "Idefics3", **sizes), "model.vision_model.", more
    )
    return Projected(replace(text, config=config, base="model.text_model."), tower)


def gemma3(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    vision = tower_sizes(projector)
    side, pool = vision["image_size"], projector.get("clip.vision.projector.scale_factor", 4)
    config = wrapping(text.config, "gemma3", "Gemma3ForConditionalGeneration") | {
        "vision_config": vision,
        "mm_tokens_per_image": (side // vision["patch_size"] // pool) ** 2,
        "boi_token_index": file.token("<start_of_image>"),
        "eoi_token_index": file.token("<end_of_image>"),
        # Many files end before this token. Any other that no prompt has can stand for embeddings.
        "image_token_index": file.token("<image_soft_token>", "<unused98>"),
    }
    processor = preprocessor(projector, "Gemma3", size={"height": side, "width": side})
    more = {
        "mm.soft_emb_norm": (_PROJECTOR + "mm_soft_emb_norm", undo.less_one),
        "mm.input_projection": (_PROJECTOR + "mm_input_projection", undo.on_floats(torch.t)),
    }
    return Projected(_like_llava(text, config), _clip(projector, processor, "vision_tower.", more))


def pixtral(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    if not projector.has("mm.patch_merger.weight"):
        raise GgufError(f"{projector} is for Pixtral itself; Octavo runs Mistral 3's tower")
    decoder, vision = text.config, tower_sizes(projector)
    if decoder["model_type"] == "llama":
        decoder = decoder | {"model_type": "mistral", "sliding_window": None}
    activation = "silu" if projector.get("clip.use_silu") else "gelu"
    config = wrapping(decoder, "mistral3", "Mistral3ForConditionalGeneration") | {
        "vision_config": vision | {"model_type": "pixtral", "hidden_act": activation},
        "spatial_merge_size": projector["clip.vision.spatial_merge_size"],
        "multimodal_projector_bias": projector.has("mm.1.bias"),
        "image_token_index": file.token("[IMG]"),
    }
    size = {"longest_edge": projector.get("clip.vision.preproc_image_size", vision["image_size"])}
    processor = preprocessor(projector, "Pixtral", size=size, patch_size=vision["patch_size"])
    block = {
        **paired_attention(vision, "attention"),
        **mlp("feed_forward"),
        "attn_out": "attention.o_proj",
        "ln1": "attention_norm",
        "ln2": "ffn_norm",
    }
    more = {
        "mm.input_norm": _PROJECTOR + "norm",
        "mm.patch_merger": _PROJECTOR + "patch_merger.merging_layer",
        "mm.1": _PROJECTOR + "linear_1",
        "mm.2": _PROJECTOR + "linear_2",
        "v.token_embd.img_break": None,  # A copy of a row of the decoder's embedding.
    }
    outer = {"v.patch_embd": "patch_conv", "v.pre_ln": "ln_pre"}
    tower = tower_of(processor, outer, block, "vision_tower.", "transformer.layers", more)
    return Projected(_like_llava(text, config), tower)


def _clip(projector: GgufFile, processor: dict[str, Any], base: str, more: Table) -> Translation:
    block = _CLIP_BLOCK | plain_mlp(projector, "mlp.fc1", "mlp.fc2")
    return tower_of(processor, _CLIP_OUTER, block, base, "encoder.layers", more)


def _like_llava(text: Translation, config: dict[str, Any]) -> Translation:
    return replace(text, config=config, base="language_model.model.", head="language_model.lm_head")
