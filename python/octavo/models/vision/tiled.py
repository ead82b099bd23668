"""Towers like CLIP and SigLIP, which see an image as square tiles of one size."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from octavo.layers.convolution import Convolution
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.encoders import like_original_transformer
from octavo.models.config.hf import HFConfig
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.tower import VisionTower, blank

TOWER_NAMES = Names(
    block="encoder.layers",
    attention_norm="layer_norm1",
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
    final_norm="post_layernorm",
)
"""CLIP's names, which SigLIP and others have kept."""


class TiledTower(VisionTower):
    """A tower that encodes tile by tile. A family adds the layers after `patches`."""

    tile_tokens: int
    """How many embeddings a tile becomes."""

    def __init__(self, config: HFConfig, patches: str, bias: bool) -> None:
        super().__init__(config.image_token_id)
        vision = config.vision_config
        self.side: int = vision.image_size
        self.patch: int = vision.patch_size
        self.grid = self.side // self.patch
        window = 3, self.patch, self.patch
        self.patches = Convolution(patches, window, vision.hidden_size, bias=bias)

    @property
    def tile(self) -> list[int]:
        """A tile's tokens."""
        return [self.image_token] * self.tile_tokens

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        return PreparedImage(self.tile, self.tiles_in(preprocessor.resize(picture)))

    def tiles_in(self, resized: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
        """The tower's arrays, from the image processor's output."""
        pixels, shape = np.asarray(resized["pixel_values"], np.uint8), (3, self.side, self.side)
        if pixels.shape[-3:] != shape:
            raise ValueError(f"its tiles have the shape {pixels.shape[-3:]}, not {shape}")
        return {"pixels": pixels.reshape(-1, *shape)}

    def forward(self, image: ImageInput) -> Tensor:
        tiles = (each.view(self.grid**2, -1) for each in self.patches_of(image, self.patch))
        return torch.cat([self.encode_tile(self.patches(tile)) for tile in tiles])

    def encode_tile(self, patches: Tensor) -> Tensor:
        """A tile's embeddings, from its embedded patches in row order."""
        raise NotImplementedError

    def largest_image(self) -> dict[str, NDArray[Any]]:
        return blank(self.side, self.side)


def tower_architecture(vision: HFConfig, layers: int, activation: str) -> Architecture:
    """The first `layers` blocks of a tower, from its `vision_config`."""
    return like_original_transformer(
        max_length=0,
        layers=layers,
        hidden_size=vision.hidden_size,
        intermediate_size=vision.intermediate_size,
        heads=vision.num_attention_heads,
        eps=vision.layer_norm_eps,
        activation=activation,
    )
