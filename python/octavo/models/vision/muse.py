"""Muse's tower, which takes an image whole. In most blocks a patch sees only its own window."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import grid_sample

from octavo.layers.embedding import Positions
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec, layer_norm
from octavo.models.architecture import Names
from octavo.models.blocks.encoders import EncoderStack, like_original_transformer
from octavo.models.config.hf import FULL, HFConfig, activation_of, unsupported
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.grids import by_window, grid_layout, inverse_frequencies
from octavo.models.vision.tower import VisionTower, blank, check_patches, count_squares, in_squares

_BASE, _WINDOWED = "model.vision_tower.", "window_attention"
_NAMES = Names(
    base=_BASE,
    attention_norm="norm1",
    qkv=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    attention_out="attn.proj",
    mlp_norm="norm2",
    up=("mlp.fc1",),
    down="mlp.fc2",
    final_norm="",
)
_MOST_EMBEDDINGS = 4096  # Of one image, with the image processor's default settings.


class MuseTower(VisionTower):
    """Blocks like the original transformer's, then three layers on each square of patches."""

    tensors = r"^(model\.)?vision_(tower|adapter|projection)\."

    def __init__(self, config: HFConfig) -> None:
        super().__init__(config.image_token_id)
        vision, text = config.vision_config, config.text_config
        self.patch: int = vision.patch_size
        self.merge: int = vision.merge_size
        self.frames: int = vision.patch_temporal
        self._side: int = vision.pos_emb_height  # Of the table of positions, and of a window.
        self._kinds: list[str] = vision.layer_types
        if vision.pos_emb_width != self._side:
            raise unsupported("pos_emb_width", vision.pos_emb_width, f"the height, {self._side}")
        if set(self._kinds) - {FULL, _WINDOWED}:
            raise unsupported("the tower's layer_types", self._kinds, f"{FULL}, {_WINDOWED}")
        width, inner = vision.hidden_size, config.projector_hidden_size
        a = like_original_transformer(
            max_length=0,
            layers=vision.num_hidden_layers,
            hidden_size=width,
            intermediate_size=vision.intermediate_size,
            heads=vision.num_attention_heads,
            eps=1e-5,
            activation=activation_of(vision.hidden_act),
        )
        self._frequencies = inverse_frequencies(vision, a.head_size // 2)
        embedder, outer = _BASE + "patch_embedder.", layer_norm(vision.layer_norm_eps)
        self.patches = Linear(
            self.frames * 3 * self.patch**2, {embedder + "patch_embedding": width}
        )
        self.positions = Positions(embedder + "position_embedding_table", self._side**2, width)
        self.first_norm = Norm(_BASE + "ln_pre", width, outer)
        self.stack = EncoderStack(a, _NAMES)
        self.last_norm = Norm(_BASE + "ln_post", width, outer)
        activation = activation_of(config.projector_hidden_act)
        self.projector = nn.Sequential(
            Linear(
                width * self.merge**2, {"model.vision_adapter.fc1": inner}, activation=activation
            ),
            Linear(inner, {"model.vision_adapter.fc2": inner}, activation=activation),
            Linear(inner, {"model.vision_projection": text.hidden_size}),
            Norm("", text.hidden_size, NormSpec(text.rms_norm_eps, weight=False)),
        )

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        patch, merge = self.patch, self.merge
        check_patches(preprocessor, patch, merge)
        pixels = np.asarray(preprocessor.resize(picture)["pixel_values"], np.uint8)
        rows, columns = count_squares(pixels, patch * merge)
        start, end = map(preprocessor.encode, ("<|image_start|>", "<|image_end|>"))
        return PreparedImage(
            start + [self.image_token] * (rows * columns) + end, {"pixels": pixels}
        )

    def forward(self, image: ImageInput) -> Tensor:
        (pixels,) = self.patches_of(image, self.patch)
        grid = rows, columns = pixels.shape[:2]
        x = self.patches(pixels.flatten(2).flatten(0, 1).repeat(1, self.frames))
        x += self._stretched_positions(rows, columns)
        order, windows = by_window(rows, columns, self._side)
        row, column = np.divmod(order, columns)
        whole = grid_layout(column + 1, row + 1, self._frequencies, self._frequencies, self.device)
        layouts = {FULL: whole, _WINDOWED: whole._replace(windows=windows)}
        x = self.first_norm(x)[torch.from_numpy(order)]
        (states,) = self.stack.tapped(x, [layouts[kind] for kind in self._kinds])
        states = self.last_norm(states)[torch.from_numpy(np.argsort(order))].unflatten(0, grid)
        return self.projector(in_squares(states, self.merge).mT.flatten(1).contiguous())

    def largest_image(self) -> dict[str, NDArray[Any]]:
        side = int(_MOST_EMBEDDINGS**0.5) * self.merge * self.patch
        return blank(side, side)

    def _stretched_positions(self, rows: int, columns: int) -> Tensor:
        """As in training, the table is stretched to `columns` by `rows`, and read in row order."""
        table = self.positions.table.float().T.reshape(1, -1, self._side, self._side)
        centres = ((torch.arange(n, device=self.device) + 0.5) * 2 / n - 1 for n in (rows, columns))
        places = torch.stack(torch.meshgrid(*centres, indexing="xy"), dim=-1)
        return grid_sample(table, places[None], align_corners=False)[0].flatten(1).T
