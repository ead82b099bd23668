"""Idefics3 and SmolVLM: an image is split into tiles, and each is shrunk by a pixel shuffle."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.layers.embedding import Positions
from octavo.layers.linear import Linear
from octavo.models.architecture import Names
from octavo.models.blocks.encoders import EncoderStack
from octavo.models.config.hf import HFConfig, activation_of
from octavo.models.image_input import PreparedImage, Preprocessor
from octavo.models.vision.decoder import VisionLanguageModel, llama_beside
from octavo.models.vision.tiled import TOWER_NAMES, TiledTower, tower_architecture
from octavo.models.vision.tower import in_squares

_BASE = "model.vision_model."
_SEPARATOR = "<fake_token_around_image>"


class Idefics3Tower(TiledTower):
    """A SigLIP tower, then a pixel shuffle and a projection."""

    tensors = r"^model\.(vision_model|connector)\."

    def __init__(self, config: HFConfig) -> None:
        super().__init__(config, _BASE + "embeddings.patch_embedding", bias=True)
        vision, self.shrink = config.vision_config, config.scale_factor
        width, outputs = vision.hidden_size, config.text_config.hidden_size
        a = tower_architecture(vision, vision.num_hidden_layers, activation_of(vision.hidden_act))
        self.tile_tokens = (self.grid // self.shrink) ** 2
        self.positions = Positions(_BASE + "embeddings.position_embedding", self.grid**2, width)
        self.stack = EncoderStack(a, replace(TOWER_NAMES, base=_BASE))
        self.projection = Linear(
            width * self.shrink**2, {"model.connector.modality_projection.proj": outputs}
        )

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        # The tiles all have one size, so padding would only turn them into floats.
        resized = preprocessor.resize(picture, return_row_col_info=True, do_pad=False)
        arrays, tile, encode = self.tiles_in(resized), self.tile, preprocessor.encode
        rows, columns = resized["rows"][0][0], resized["cols"][0][0]
        tokens, ending = [], ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                tokens += encode(f"{ending}{_SEPARATOR}<row_{row}_col_{column}>") + tile
                ending = ""
            ending = "\n\n" if row == rows else "\n"
        tokens += encode(f"{ending}{_SEPARATOR}<global-img>") + tile + encode(_SEPARATOR)
        return PreparedImage(tokens, arrays)

    def encode_tile(self, patches: Tensor) -> Tensor:
        self.positions.add_to(patches, self._position_ids().to(patches.device))
        states = self.stack(patches).unflatten(0, (self.grid, self.grid))
        return self.projection(in_squares(states, self.shrink).flatten(1))

    def _position_ids(self) -> Tensor:
        """The patches' positions: 0, 1, 2 and so on, but for transformers' rounding of buckets."""
        fractions = torch.arange(self.grid, dtype=torch.float32) * (1 / torch.tensor(self.grid))
        edges = torch.arange(1 / self.grid, 1.0, 1 / self.grid, dtype=torch.float32)
        along = torch.bucketize(fractions, edges, right=True, out_int32=True)
        return (along[:, None] * self.grid + along).flatten()


def idefics3(config: HFConfig, max_length: int | None) -> VisionLanguageModel:
    names = Names(base="model.text_model.")
    return VisionLanguageModel(llama_beside(config, max_length), names, Idefics3Tower(config))


ARCHITECTURES = {"Idefics3ForConditionalGeneration": idefics3}
