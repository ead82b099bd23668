"""Pixtral's tower with Mistral 3's projector. It takes an image whole, at about its own size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo.layers.convolution import Convolution
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.encoders import EncoderStack
from octavo.models.config.hf import HFConfig, activation_of, unsupported
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.decoder import LLAVA_TENSORS
from octavo.models.vision.grids import grid_layout, inverse_frequencies
from octavo.models.vision.tower import VisionTower, blank, count_squares, in_squares

_BASE, _PROJECTOR = "vision_tower.", "multi_modal_projector."
_NAMES = Names(
    base=_BASE,
    block="transformer.layers",
    attention_norm="attention_norm",
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    attention_out="attention.o_proj",
    mlp_norm="ffn_norm",
    up=("feed_forward.gate_proj", "feed_forward.up_proj"),
    down="feed_forward.down_proj",
    final_norm="",
)


class PixtralTower(VisionTower):
    """Blocks like Llama's, then a layer that merges each square of patches, and a small MLP."""

    tensors = LLAVA_TENSORS

    def __init__(self, config: HFConfig) -> None:
        super().__init__(config.image_token_id)
        vision, text = config.vision_config, config.text_config
        if vision.model_type != "pixtral":
            raise unsupported("the vision tower", vision.model_type, "pixtral")
        if (layer := config.vision_feature_layer) not in (-1, vision.num_hidden_layers):
            raise unsupported("vision_feature_layer", layer, "-1")
        width, heads, outputs = vision.hidden_size, vision.num_attention_heads, text.hidden_size
        a = Architecture(
            vocab_size=0,
            max_length=0,
            layers=vision.num_hidden_layers,
            hidden_size=width,
            intermediate_size=vision.intermediate_size,
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            tied_head=True,
            norm=NormSpec(1e-5),
            activation=activation_of(vision.hidden_act),
            gated=True,
        )
        self.patch: int = vision.patch_size
        self.merge: int = config.spatial_merge_size
        self._longest_side: int = vision.image_size
        self._frequencies = inverse_frequencies(vision, a.head_size)
        window = 3, self.patch, self.patch
        self.patches = Convolution(_BASE + "patch_conv", window, width, bias=False)
        self.first_norm = Norm(_BASE + "ln_pre", width, a.norm)
        self.stack = EncoderStack(a, _NAMES)
        self.last_norm = Norm(_PROJECTOR + "norm", width, NormSpec(text.rms_norm_eps))
        merging = {_PROJECTOR + "patch_merger.merging_layer": width}
        self.merger = Linear(width * self.merge**2, merging)
        bias, activation = config.multimodal_projector_bias, config.projector_hidden_act
        first, second = ({f"{_PROJECTOR}linear_{i}": outputs} for i in (1, 2))
        self.up = Linear(width, first, bias=bias, activation=activation_of(activation))
        self.down = Linear(outputs, second, bias=bias)

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        square = self.patch * self.merge
        resized = preprocessor.resize(picture, patch_size=square)
        pixels = np.asarray(resized["pixel_values"], np.uint8)
        rows, columns = count_squares(pixels, square)
        row = [self.image_token] * columns
        tokens = (row + preprocessor.encode("[IMG_BREAK]")) * (rows - 1) + row
        return PreparedImage(tokens + preprocessor.encode("[IMG_END]"), {"pixels": pixels})

    def forward(self, image: ImageInput) -> Tensor:
        (pixels,) = self.patches_of(image, self.patch)
        grid = pixels.shape[:2]
        rows, columns = np.indices(grid).reshape(2, -1)
        frequencies = self._frequencies[::2], self._frequencies[1::2]
        layout = grid_layout(rows, columns, *frequencies, self.device)
        x = self.first_norm(self.patches(pixels.view(len(rows), -1)))
        states = self.last_norm(self.stack(x, layout)).unflatten(0, grid)
        by_channel = in_squares(states, self.merge).mT.flatten(1).contiguous()
        return self.down(self.up(self.merger(by_channel)))

    def largest_image(self) -> dict[str, NDArray[Any]]:
        side = self._longest_side + -self._longest_side % (self.patch * self.merge)
        return blank(side, side)
