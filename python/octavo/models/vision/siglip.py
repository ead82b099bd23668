"""Gemma 3's tower: SigLIP, then an average over squares of patches, a norm and a projection."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo.layers.embedding import Positions
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec
from octavo.models.blocks.encoders import EncoderStack
from octavo.models.config.hf import HFConfig, activation_of, unsupported
from octavo.models.image_input import PreparedImage, Preprocessor
from octavo.models.vision.decoder import LLAVA_TENSORS
from octavo.models.vision.tiled import TOWER_NAMES, TiledTower, tower_architecture
from octavo.models.vision.tower import in_squares

RESPELLED = {r"\.mm_input_projection_weight$": ".mm_input_projection.weight"}
"""`Names.respelled` for the projection, which is a bare parameter and not a module."""
UNREAD = r"^vision_tower\.head\."
"""SigLIP's pooling head."""

_BASE, _PROJECTOR = "vision_tower.", "multi_modal_projector."
# transformers keeps these defaults in the class that joins the image processor to the tokenizer.
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}


class Gemma3Tower(TiledTower):
    """An image is one tile. With `do_pan_and_scan`, crops of a long one follow it."""

    tensors = LLAVA_TENSORS

    def __init__(self, config: HFConfig) -> None:
        super().__init__(config, _BASE + "embeddings.patch_embedding", bias=True)
        vision, count = config.vision_config, config.mm_tokens_per_image
        self._pool = max(self.grid // int(count**0.5), 1)
        if count * self._pool**2 != self.grid**2:
            raise unsupported("mm_tokens_per_image", count, f"a square that divides {self.grid**2}")
        self.tile_tokens = self.bidirectional = count
        self.placeholder, self._end = config.boi_token_id, config.eoi_token_id
        a = tower_architecture(vision, vision.num_hidden_layers, activation_of(vision.hidden_act))
        width = a.hidden_size
        self.positions = Positions(_BASE + "embeddings.position_embedding", self.grid**2, width)
        self.stack = EncoderStack(a, replace(TOWER_NAMES, base=_BASE))
        norm = NormSpec(vision.layer_norm_eps, weight_offset=1)
        self.norm = Norm(_PROJECTOR + "mm_soft_emb_norm", width, norm)
        projection = {_PROJECTOR + "mm_input_projection": config.text_config.hidden_size}
        self.projection = Linear(width, projection, transposed=True)

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        processor, encode = preprocessor.image_processor, preprocessor.encode
        crops = {key: getattr(processor, key) or usual for key, usual in _PAN_AND_SCAN.items()}
        arrays = self.tiles_in(preprocessor.resize(picture, **crops))
        texts = ["\n\n"] * 2
        if count := len(arrays["pixels"]) - 1:
            texts = [
                "Here is the original image \n\n",
                "\n\n and here are some crops to help you see better \n\n",
                *["\n\n \n\n"] * (count - 1),
                "\n\n",
            ]
        tokens = encode(texts[0])
        for text in texts[1:]:
            tokens += [self.placeholder, *self.tile, self._end, *encode(text)]
        return PreparedImage(tokens, arrays)

    def encode_tile(self, patches: Tensor) -> Tensor:
        order = torch.arange(len(patches), dtype=torch.int32, device=patches.device)
        self.positions.add_to(patches, order)
        states = self.stack(patches).unflatten(0, (self.grid, self.grid))
        return self.projection(self.norm(in_squares(states, self._pool).mean(1)))
