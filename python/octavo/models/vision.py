"""Vision-language models: a decoder, and a tower that turns an image into its embeddings."""

from collections.abc import Mapping
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch
from torch import Tensor

from octavo.layers.base import Batch
from octavo.layers.convolution import Convolution
from octavo.layers.linear import Linear
from octavo.layers.splice import Splice
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.encoders import like_original_transformer
from octavo.models.config.hf import HFConfig, unsupported
from octavo.models.decoder import Decoder
from octavo.models.info import Encode, ImageEncoderInfo
from octavo.models.llama import like_llama
from octavo.models.model import InputEncoder
from octavo.models.tiles import Tiles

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


class VisionTower(InputEncoder):
    """An image encoder that works tile by tile.

    A family adds the layers after `patches`, and says which tokens stand for an image.
    """

    tile_tokens: int
    """How many embeddings a tile becomes."""
    processor_kwargs: ClassVar[Mapping[str, Any]] = {}
    """Keywords for the image processor."""

    def __init__(self, config: HFConfig, patches: str, bias: bool) -> None:
        super().__init__()
        vision = config.vision_config
        self.placeholder: int = config.image_token_id
        """The token that stands for an image, and then for each of its embeddings."""
        self.side: int = vision.image_size
        self.patch: int = vision.patch_size
        self.grid = self.side // self.patch
        window = 3, self.patch, self.patch
        self.patches = Convolution(patches, window, vision.hidden_size, bias=bias)

    def describe(self) -> ImageEncoderInfo:
        return ImageEncoderInfo(
            placeholder=self.placeholder,
            tile_side=self.side,
            tile_tokens=self.tile_tokens,
            processor_kwargs=self.processor_kwargs,
            expand_placeholder=self.expand_placeholder,
        )

    @staticmethod
    def expand_placeholder(tile: list[int], processed: Any, encode: Encode) -> list[int]:
        """The tokens that replace an image's placeholder, given the image processor's output."""
        return tile

    def forward(self, patches: Tensor) -> Tensor:
        """A tile's embeddings, from its embedded patches in row-major order."""
        raise NotImplementedError

    def encode(self, data: bytes) -> Tensor:
        tiles = msgspec.msgpack.decode(data, type=Tiles)
        mean = np.array(tiles.mean, np.float32).reshape(-1, 1, 1)
        deviation = np.array(tiles.deviation, np.float32).reshape(-1, 1, 1)
        grid, patch, embeddings = self.grid, self.patch, []
        for tile in np.frombuffer(tiles.pixels, np.uint8).reshape(-1, 3, self.side, self.side):
            covered = tile[:, : grid * patch, : grid * patch]
            pixels = ((covered * tiles.scale).astype(np.float32) - mean) / deviation
            windows = pixels.reshape(3, grid, patch, grid, patch).transpose(1, 3, 0, 2, 4)
            patches = self.patches(self.as_activations(windows.reshape(grid * grid, -1)))
            embeddings.append(self(patches))
        return torch.cat(embeddings)

    def largest_input(self) -> bytes:
        return msgspec.msgpack.encode(Tiles(bytes(3 * self.side**2)))  # Tiles go one by one.


class VisionLanguageModel(Decoder):
    """A Llama decoder in whose input a tower's embeddings replace the image placeholders."""

    def __init__(
        self, config: HFConfig, max_length: int | None, names: Names, tower: VisionTower
    ) -> None:
        text = config.text_config
        if text.model_type != "llama":
            raise unsupported("the language model", text.model_type, "llama")
        architecture = like_llama(
            text,
            max_length,
            tied_head=config.tie_word_embeddings,
            **biases(text.attention_bias, text.mlp_bias),
        )
        super().__init__(architecture, names)
        self.tower = tower
        self.splice = Splice()
        for layer in tower.modules():
            if isinstance(layer, Linear):
                layer.role = "exact"

    def embed(self, batch: Batch) -> Tensor:
        return self.splice(super().embed(batch))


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
