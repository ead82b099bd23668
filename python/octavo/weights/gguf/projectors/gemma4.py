"""The image encoders of Gemma 4, and Muse's."""

from dataclasses import replace
from typing import Any

import torch

from octavo.weights.gguf import undo
from octavo.weights.gguf.architectures.common import mlp, paired_attention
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

_LINEAR_LAYERS = {
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    "attn_out": "self_attn.o_proj",
    **mlp(),
}
_BOUNDS = "input_min", "input_max", "output_min", "output_max"
_GEMMA4_BLOCK: Table = {
    **{stored: f"{own}.linear" for stored, own in _LINEAR_LAYERS.items()},
    **{
        f"{stored}.{bound}": (f"{own}.{bound}", undo.on_floats(torch.squeeze))
        for stored, own in _LINEAR_LAYERS.items()
        for bound in _BOUNDS
    },
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_GEMMA4_OUTER: Table = {
    "v.patch_embd": (
        "patch_embedder.input_proj",
        undo.on_floats(lambda kernel: kernel.permute(0, 2, 3, 1).flatten(1)),
    ),
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
}
_PROJECTION = {"mm.input_projection": "model.embed_vision.embedding_projection"}
_MUSE_OUTER: Table = {
    "v.patch_embd": ("patch_embedder.patch_embedding", undo.on_floats(lambda w: w.flatten(1))),
    "v.position_embd": "patch_embedder.position_embedding_table",
    "v.pre_ln": "ln_pre",
    "v.post_ln": "ln_post",
}
_MUSE_PROJECTOR = {
    "mm.0": "model.vision_adapter.fc1",
    "mm.1": "model.vision_adapter.fc2",
    "mm.2": "model.vision_projection",
}


def gemma4(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    sizes = tower_sizes(projector)
    kept = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    vision = {key: sizes[key] for key in kept} | {
        "num_key_value_heads": sizes["num_attention_heads"],
        "head_dim": projector.shape("v.blk.0.attn_q_norm.weight")[0],
        "position_embedding_size": projector.shape("v.position_embd.weight")[1],
        "use_clipped_linears": projector.has("v.blk.0.attn_q.input_min"),
        "standardize": projector.has("v.std_bias"),
    }
    kind = "gemma4", "Gemma4ForConditionalGeneration"
    decoder, processor = _gemma4(file, text, projector, kind, vision)
    names = "model.vision_tower.", "encoder.layers", _PROJECTION
    return Projected(decoder, tower_of(processor, _GEMMA4_OUTER, _GEMMA4_BLOCK, *names))


def gemma4_unified(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    _, positions, width = projector.shape("v.position_embd.weight")
    vision = {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": positions}
    kind = "gemma4_unified", "Gemma4UnifiedForConditionalGeneration"
    decoder, processor = _gemma4(file, text, projector, kind, vision)
    # The file has a square's pixels channel by channel.
    order = torch.arange(projector.shape("v.patch_embd.weight")[1]).view(3, -1).T.flatten()
    by_pixel = undo.on_floats(lambda weight: weight[..., order])
    outer: Table = {
        "v.patch_norm.1": ("patch_ln1", by_pixel),
        "v.patch_embd.weight": ("patch_dense.weight", by_pixel),
        "v.patch_embd.bias": "patch_dense.bias",
        "v.patch_norm.2": "patch_ln2",
        "v.position_embd.weight": ("pos_embedding", undo.on_floats(lambda w: w.transpose(0, 1))),
        "v.patch_norm.3": "pos_norm",
    }
    names = "model.vision_embedder.", "", _PROJECTION
    return Projected(decoder, tower_of(processor, outer, {}, *names))


def muse(file: GgufFile, text: Translation, projector: GgufFile) -> Projected:
    sizes, merge = tower_sizes(projector), projector.get("clip.vision.spatial_merge_size", 2)
    side = sizes.pop("image_size") // sizes["patch_size"] // merge
    inner, merged = projector.shape("mm.0.weight")
    config = wrapping(text.config, "muse_glimmer", "MuseGlimmerForConditionalGeneration") | {
        # The file has the sum of the kernels of a patch's frames, which in a picture are alike.
        "vision_config": sizes
        | {"pos_emb_height": side, "pos_emb_width": side, "merge_size": merge, "patch_temporal": 1},
        "out_hidden_size": merged,
        "projector_hidden_size": inner,
        "image_token_id": file.token("<|patch|>"),
    }
    processor = preprocessor(
        projector, "MuseGlimmer", patch_size=sizes["patch_size"], merge_size=merge
    )
    block = {
        **paired_attention(sizes, "attn"),
        **plain_mlp(projector, "mlp.fc1", "mlp.fc2"),
        "attn_out": "attn.proj",
        "ln1": "norm1",
        "ln2": "norm2",
    }
    names = "model.vision_tower.", "layers", _MUSE_PROJECTOR
    return Projected(replace(text, config=config), tower_of(processor, _MUSE_OUTER, block, *names))


def _gemma4(
    file: GgufFile,
    text: Translation,
    projector: GgufFile,
    kind: tuple[str, str],
    vision: dict[str, Any],
) -> tuple[Translation, dict[str, Any]]:
    """The decoder with the whole model's config, and the image processor's settings."""
    patches = {
        "patch_size": projector["clip.vision.patch_size"],
        "pooling_kernel_size": projector.get("clip.vision.projector.scale_factor", 3),
    }
    # No file says so, but only in the small models does an image not see itself both ways.
    both_ways = None if text.config["hidden_size_per_layer_input"] else "vision"
    inner = {"model_type": f"{kind[0]}_text", "use_bidirectional_attention": both_ways}
    epsilon = projector["clip.vision.attention.layer_norm_epsilon"]
    config = wrapping(text.config | inner, *kind) | {
        "vision_config": vision | patches | {"rms_norm_eps": epsilon},
        "boi_token_id": file.token("<|image>"),
        "eoi_token_id": file.token("<image|>"),
        "image_token_id": file.token("<|image|>"),
    }
    family = kind[1].removesuffix("ForConditionalGeneration")
    return replace(text, config=config), preprocessor(projector, family, **patches)
