"""Kimi's tower, which takes an image whole, at about its own size, and its projector."""

import math
import re
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import interpolate

from octavo.layers.base import Layer
from octavo.layers.convolution import Convolution
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, layer_norm
from octavo.models.architecture import Names
from octavo.models.blocks.encoders import EncoderStack, Layout, like_original_transformer
from octavo.models.config.hf import HFConfig, activation_of, require_settings, unsupported
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.grids import grid_layout, inverse_frequencies
from octavo.models.vision.tower import VisionTower, blank, check_patches, count_squares, in_squares
from octavo.weights.checkpoint import Readers
from octavo.weights.loader import Loader

_BLOCK, _OURS = r"^vision_tower\.layers\.(\d+)\.", r"vision_tower.encoder.blocks.\1."
RESPELLED = {
    r"^model\.(?=vision_tower|mm_projector)": "",
    **{_BLOCK + rf"norm{i + 1}\.": _OURS + f"norm{i}." for i in range(2)},
    **{_BLOCK + rf"mlp\.fc{i + 1}\.": _OURS + f"mlp.fc{i}." for i in range(2)},
    _BLOCK + r"attn\.proj\.": _OURS + "wo.",
    _BLOCK: _OURS,
    r"^vision_tower\.final_layernorm\.": "vision_tower.encoder.final_layernorm.",
    r"^vision_tower\.encoder\.patch_embed\.": "vision_tower.patch_embed.",
    r"\.pos_emb\.position_embeddings$": ".pos_emb.weight",
    r"^mm_projector\.in_proj\.": "mm_projector.proj.0.",
    r"^mm_projector\.out_proj\.": "mm_projector.proj.2.",
}
"""`Names.respelled` for transformers' own names. Those also need `KimiTower.fuse_projections`."""

_NAMES = Names(
    base="vision_tower.encoder.",
    block="blocks",
    attention_norm="norm0",
    qkv=("wqkv",),
    attention_out="wo",
    mlp_norm="norm1",
    up=("mlp.fc0",),
    down="mlp.fc1",
    final_norm="final_layernorm",
)
# Published configs state these, and transformers does not read them.
_ONLY_VALUES = {
    "pos_emb_type": "divided_fixed",
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "projector_hidden_act": "gelu",
}
_MOST_EMBEDDINGS = 4352  # Of one image, padding included, with the published processor's settings.


class GridPositions(Layer):
    """A table of positions in two dimensions, which is stretched to each image's grid."""

    def __init__(self, name: str, rows: int, columns: int, width: int) -> None:
        super().__init__()
        self.name = name
        self.shape = rows, columns, width

    @property
    def weight_count(self) -> int:
        return math.prod(self.shape)

    def load(self, loader: Loader) -> None:
        self.table = loader.vector(f"{self.name}.weight", *self.shape).permute(2, 0, 1).contiguous()

    def forward(self, rows: int, columns: int) -> Tensor:
        return interpolate(self.table[None], (rows, columns), mode="bicubic")[0].flatten(1).T


class KimiTower(VisionTower):
    """Blocks like the original transformer's with rotary, then an MLP on each square of patches."""

    tensors = r"^(model\.)?(vision_tower|mm_projector)\."

    def __init__(self, config: HFConfig, max_length: int) -> None:
        super().__init__(getattr(config, "media_placeholder_token_id", config.image_token_id))
        vision = config.vision_config

        def setting(prefix: str, name: str) -> int:
            """A published config has it under a prefix, and transformers then has its default."""
            return getattr(vision, prefix + name, getattr(vision, name))

        require_settings(vision, _ONLY_VALUES)
        self.patch: int = vision.patch_size
        self.merge: int = vision.merge_kernel_size[0]
        if list(vision.merge_kernel_size) != [self.merge] * 2:
            raise unsupported("merge_kernel_size", vision.merge_kernel_size, "a square")
        self._most_embeddings = min(max_length, _MOST_EMBEDDINGS)
        width, self._heads = setting("vt_", "hidden_size"), setting("vt_", "num_attention_heads")
        a = like_original_transformer(
            max_length=0,
            layers=setting("vt_", "num_hidden_layers"),
            hidden_size=width,
            intermediate_size=setting("vt_", "intermediate_size"),
            heads=self._heads,
            eps=1e-5,
            activation=activation_of(vision.hidden_act),
        )
        self._frequencies = inverse_frequencies(vision, a.head_size // 2)
        embedder, window = "vision_tower.patch_embed.", (3, self.patch, self.patch)
        self.patches = Convolution(embedder + "proj", window, width)
        rows, columns = setting("init_", "pos_emb_height"), setting("init_", "pos_emb_width")
        self.positions = GridPositions(embedder + "pos_emb", rows, columns, width)
        self.stack = EncoderStack(a, _NAMES)
        eps = getattr(vision, "projector_ln_eps", config.projection_layer_norm_eps)
        self.norm = Norm("mm_projector.pre_norm", width, layer_norm(eps))
        square = width * self.merge**2
        self.projector = nn.Sequential(
            Linear(square, {"mm_projector.proj.0": square}, bias=True, activation="gelu"),
            Linear(square, {"mm_projector.proj.2": config.text_config.hidden_size}, bias=True),
        )

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        patch, merge = self.patch, self.merge
        check_patches(preprocessor, patch, merge)
        pixels = np.asarray(preprocessor.resize(picture)["pixel_values"], np.uint8)
        rows, columns = count_squares(pixels, patch * merge)
        return PreparedImage([self.image_token] * (rows * columns), {"pixels": pixels})

    def forward(self, image: ImageInput) -> Tensor:
        (pixels,) = self.patches_of(image, self.patch)
        grid = pixels.shape[:2]
        x = self.patches(pixels.flatten(2).flatten(0, 1).contiguous())
        x += self.positions(*grid)
        states = self.norm(self.stack(x, self._layout(*grid))).unflatten(0, grid)
        return self.projector(in_squares(states, self.merge).flatten(1))

    def largest_image(self) -> dict[str, NDArray[Any]]:
        side = math.ceil(self._most_embeddings**0.5) * self.merge * self.patch
        return blank(side, side)

    def fuse_projections(self, readers: Readers) -> Readers:
        """Undo transformers' splitting of `wqkv`, and its reordering of rotary pairs to halves."""

        def fused(*parts: Any) -> Tensor:
            query, key, value = (read() for read in parts)
            halves = (each.unflatten(0, (self._heads, 2, -1)) for each in (query, key))
            return torch.cat([*(each.transpose(1, 2).flatten(0, 2) for each in halves), value])

        readers = dict(readers)
        for name in [name for name in readers if re.match(rf"{self.tensors}.*q_proj", name)]:
            parts = [name.replace("q_proj", f"{part}_proj") for part in "qkv"]
            if readers.keys() >= set(parts):
                whole = name.replace("attn.q_proj", "wqkv")
                readers[whole] = partial(fused, *map(readers.pop, parts))
        return readers

    def _layout(self, rows: int, columns: int) -> Layout:
        """Neighbouring channels are pairs, which turn with a patch's column and its row in turn."""
        row, column = np.divmod(np.arange(rows * columns), columns)
        runs = grid_layout(column, row, self._frequencies, self._frequencies, self.device).cos_sin
        assert runs is not None
        return Layout(runs.unflatten(1, (2, 2, -1)).mT.flatten(1), interleaved=True)
