"""Qwen's towers, which take an image whole, at about its own size.

Attention turns with each patch's row and column. Each square of patches then becomes one embedding,
and the decoder's positions follow the grid of those.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from octavo.layers.convolution import Convolution
from octavo.layers.embedding import Positions
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec, layer_norm
from octavo.models.architecture import Names
from octavo.models.blocks.encoders import (
    EncoderStack,
    FullAttention,
    Layout,
    like_original_transformer,
)
from octavo.models.blocks.mlp import MLP
from octavo.models.blocks.transformer import MakeMixer, MakeMLP
from octavo.models.config.hf import HFConfig, activation_of, unsupported
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.grids import by_window, grid_layout, inverse_frequencies
from octavo.models.vision.tower import VisionTower, blank, check_patches

RESPELLED = {r"^model\.visual\.": "visual."}
"""`Names.respelled` for a model with one of these towers."""

_BASE = "visual."
TOWER_NAMES = Names(
    base=_BASE,
    block="blocks",
    attention_norm="norm1",
    qkv=("attn.qkv",),
    attention_out="attn.proj",
    mlp_norm="norm2",
    final_norm="",
)
_EPS = 1e-6
_MOST_EMBEDDINGS = 16384  # Of one image, with the settings of any published processor.


class Merger(nn.Module):
    """A norm and an MLP, which make one embedding of each square of patches."""

    def __init__(self, norm: Norm, up: str, down: str, vision: HFConfig) -> None:
        super().__init__()
        width = vision.hidden_size * vision.spatial_merge_size**2
        self.norm = norm
        self.up = Linear(width, {up: width}, bias=True, activation="gelu")
        self.down = Linear(width, {down: vision.out_hidden_size}, bias=True)

    def forward(self, patches: Tensor) -> Tensor:
        normed = self.norm(patches.view(-1, self.norm.width))
        return self.down(self.up(normed.view(-1, self.up.in_features)))


class QwenTower(VisionTower):
    """What the generations share. Patches are taken square by square, as the merger needs them."""

    tensors = r"^(model\.)?visual\."

    def __init__(
        self,
        config: HFConfig,
        max_length: int,
        names: Names,
        bias: bool,
        mixer: MakeMixer = FullAttention,
        mlp: MakeMLP = MLP,
        **overrides: Any,
    ) -> None:
        super().__init__(config.image_token_id)
        vision, width = config.vision_config, config.text_config.hidden_size
        if vision.out_hidden_size != width:
            raise unsupported("out_hidden_size", vision.out_hidden_size, f"the decoder's {width}")
        self.patch: int = vision.patch_size
        self.merge: int = vision.spatial_merge_size
        self.frames: int = vision.temporal_patch_size
        self._most_embeddings = min(max_length, _MOST_EMBEDDINGS)
        a = like_original_transformer(
            max_length=0,
            layers=vision.depth,
            hidden_size=vision.hidden_size,
            intermediate_size=vision.intermediate_size,
            heads=vision.num_heads,
            eps=_EPS,
            activation=activation_of(vision.hidden_act),
        )
        self._frequencies = inverse_frequencies(vision, a.head_size // 2)
        window = 3, self.frames, self.patch, self.patch
        self.patches = Convolution(_BASE + "patch_embed.proj", window, a.hidden_size, bias=bias)
        self.stack = EncoderStack(replace(a, **overrides), names, mlp=mlp, mixer=mixer)

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        patch, merge = self.patch, self.merge
        check_patches(preprocessor, patch, merge)
        resized = preprocessor.resize(picture, temporal_patch_size=1)
        rows, columns = (int(each) // merge for each in resized["image_grid_thw"][0][1:])
        squares = np.asarray(resized["pixel_values"], np.uint8)
        squares = squares.reshape(rows, columns, merge, merge, 3, patch, patch)
        pixels = squares.transpose(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * merge * patch, -1)
        tokens = [self.image_token] * (rows * columns)
        return PreparedImage(tokens, {"pixels": pixels}, grid=(rows, columns))

    def largest_image(self) -> dict[str, NDArray[Any]]:
        side = int(np.ceil(self._most_embeddings**0.5)) * self.merge * self.patch
        return blank(side, side)

    def embed_patches(self, image: ImageInput) -> Tensor:
        """`[rows, columns, width]`. A still image is each of a patch's frames."""
        (pixels,) = self.patches_of(image, self.patch)
        frames = pixels.flatten(0, 1)[:, :, None].expand(-1, -1, self.frames, -1)
        return self.patches(frames.flatten(1).contiguous()).unflatten(0, pixels.shape[:2])

    def arrange(self, patches: Tensor, squares: NDArray[np.int_]) -> tuple[Tensor, Layout]:
        """The patches of these squares, which are numbered in row order, and their layout."""
        row, column = np.divmod(squares[:, None], patches.shape[1] // self.merge)
        down, across = np.divmod(np.arange(self.merge**2), self.merge)
        rows, columns = (row * self.merge + down).ravel(), (column * self.merge + across).ravel()
        layout = grid_layout(rows, columns, self._frequencies, self._frequencies, self.device)
        return patches[torch.from_numpy(rows), torch.from_numpy(columns)], layout


class Qwen25Tower(QwenTower):
    """Qwen2.5-VL's tower, in most of whose blocks a patch sees only its own window."""

    def __init__(self, config: HFConfig, max_length: int) -> None:
        vision, norm = config.vision_config, NormSpec(_EPS)
        super().__init__(config, max_length, TOWER_NAMES, bias=False, norm=norm, gated=True)
        self._window = vision.window_size // self.merge // self.patch  # In squares.
        self._full = set(vision.fullatt_block_indexes)
        name = _BASE + "merger."
        before = Norm(name + "ln_q", vision.hidden_size, norm)
        self.merger = Merger(before, name + "mlp.0", name + "mlp.2", vision)

    def forward(self, image: ImageInput) -> Tensor:
        patches = self.embed_patches(image)
        rows, columns = (each // self.merge for each in patches.shape[:2])
        order, windows = by_window(rows, columns, self._window)
        x, whole = self.arrange(patches, order)
        windowed = whole._replace(windows=[(n, size * self.merge**2) for n, size in windows])
        blocks = range(len(self.stack.blocks))
        (states,) = self.stack.tapped(x, [whole if i in self._full else windowed for i in blocks])
        return self.merger(states)[torch.from_numpy(np.argsort(order))]


class Qwen3Tower(QwenTower):
    """The tower of Qwen3-VL and Qwen3.5, with a table of positions that is stretched to the image.

    Qwen3-VL also merges the states after some blocks, for the decoder's first blocks (DeepStack).
    """

    def __init__(self, config: HFConfig, max_length: int) -> None:
        names = replace(TOWER_NAMES, up=("mlp.linear_fc1",), down="mlp.linear_fc2")
        super().__init__(config, max_length, names, bias=True)
        vision = config.vision_config
        width, count = vision.hidden_size, vision.num_position_embeddings
        self.positions = Positions(_BASE + "pos_embed", count, width)
        self._side = int(count**0.5)

        def merger(name: str, norm_width: int) -> Merger:
            norm = Norm(f"{_BASE}{name}.norm", norm_width, layer_norm(_EPS))
            return Merger(norm, f"{_BASE}{name}.linear_fc1", f"{_BASE}{name}.linear_fc2", vision)

        self.merger = merger("merger", width)
        # Qwen3.5's config.json has the setting too, and its model ignores it.
        has_taps = config.model_type.startswith("qwen3_vl")
        self._taps = list(vision.deepstack_visual_indexes) if has_taps else []
        if self._taps != sorted(set(self._taps) & set(range(vision.depth))):
            raise unsupported("deepstack_visual_indexes", self._taps, "blocks, in rising order")
        self.deepstack = len(self._taps)
        self.deep_mergers = nn.ModuleList(
            merger(f"deepstack_merger_list.{i}", width * self.merge**2)
            for i in range(self.deepstack)
        )

    def forward(self, image: ImageInput) -> Tensor:
        patches = self.embed_patches(image)
        rows, columns, _ = patches.shape
        table = self.positions.table[: self._side**2].float().unflatten(0, (self._side, -1))
        patches += _stretched(_stretched(table, columns, dim=1), rows, dim=0)
        x, layout = self.arrange(patches, np.arange(rows * columns // self.merge**2))
        states = self.stack.tapped(x, [layout] * len(self.stack.blocks), self._taps)
        mergers = [*self.deep_mergers, self.merger]
        *deep, last = (merger(each) for merger, each in zip(mergers, states, strict=True))
        return torch.cat([last, *deep], dim=1)


def _stretched(table: Tensor, size: int, dim: int) -> Tensor:
    """A table, interpolated linearly to `size` along one dimension with its ends kept."""
    table, last = table.movedim(dim, -1), table.shape[dim] - 1
    places = torch.arange(size, device=table.device).float() * last / max(size - 1, 1)
    below, share = places.long(), places.frac()
    above = (below + 1).clamp(max=last)
    return (table[..., below] * (1 - share) + table[..., above] * share).movedim(-1, dim)
