"""What the translations of projectors share."""

from typing import Any, NamedTuple

from octavo.weights.gguf.file import GgufFile
from octavo.weights.gguf.tables import Table, Translation


class Projected(NamedTuple):
    """A model that takes images."""

    decoder: Translation
    """Of the language model's file. Its config is the whole model's."""
    tower: Translation
    """Of the projector. Its config is the contents of preprocessor_config.json."""


def wrapping(text: dict[str, Any], model_type: str, architecture: str) -> dict[str, Any]:
    """The config of a model that has the decoder `text` as a part."""
    return {
        "model_type": model_type,
        "architectures": [architecture],
        "text_config": text | {"architectures": None},
        **{key: text[key] for key in ("tie_word_embeddings", "dtype") if key in text},
    }


def tower_sizes(projector: GgufFile) -> dict[str, Any]:
    """The `vision_config` of a tower like CLIP's."""
    width = projector["clip.vision.embedding_length"]
    return {
        "hidden_size": width,
        "intermediate_size": sum(projector.shape("v.blk.0.ffn_up.weight")) - width,
        "num_hidden_layers": projector["clip.vision.block_count"],
        "num_attention_heads": projector["clip.vision.attention.head_count"],
        "layer_norm_eps": projector["clip.vision.attention.layer_norm_epsilon"],
        "image_size": projector["clip.vision.image_size"],
        "patch_size": projector["clip.vision.patch_size"],
    }


def preprocessor(projector: GgufFile, family: str, **settings: Any) -> dict[str, Any]:
    return {
        "image_processor_type": f"{family}ImageProcessor",
        "image_mean": projector["clip.vision.image_mean"],
        "image_std": projector["clip.vision.image_std"],
        **settings,
    }


def plain_mlp(projector: GgufFile, up: str, down: str) -> dict[str, str]:
    """The first converters gave each of the two matrices the other's name."""
    rows, columns = projector.shape("v.blk.0.ffn_up.weight")
    return {"ffn_up": down, "ffn_down": up} if rows < columns else {"ffn_up": up, "ffn_down": down}


def tower_of(
    processor: dict[str, Any],
    outer: Table,
    block: Table,
    base: str,
    blocks: str,
    more: Table | None = None,
) -> Translation:
    return Translation(
        processor, outer, block, base, blocks, stored_blocks="v.blk", more=more or {}
    )
