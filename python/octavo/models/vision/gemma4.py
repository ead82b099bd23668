"""Gemma 4's image encoders. Both take an image scaled to a budget of embeddings, in any shape."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from octavo import ops
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec, layer_norm
from octavo.models.architecture import Names
from octavo.models.blocks.branch import Mixer
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.encoders import EncoderStack, Layout, attend, like_original_transformer
from octavo.models.blocks.transformer import SandwichBlock
from octavo.models.config.hf import HFConfig, activation_of, unsupported
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.grids import grid_layout, inverse_frequencies
from octavo.models.vision.tower import VisionTower, blank, in_squares
from octavo.weights.loader import Loader

RESPELLED = {
    r"embed_vision\.multimodal_embedder\.": "embed_vision.",
    r"embed_vision\.(?=patch_|pos_)": "vision_embedder.",
}
"""`Names.respelled` for transformers' own names of the encoder that has no tower."""

_TOWER, _EMBEDDER = "model.vision_tower.", "model.vision_embedder."
_NAMES = Names(
    base=_TOWER, block="encoder.layers", mlp_norm="pre_feedforward_layernorm", final_norm=""
)
_LARGEST = 32, 35  # Rows and columns of embeddings, as many as the image processor ever makes.


class Gemma4Encoder(VisionTower):
    """What the two share. Each square of patches becomes one embedding.

    `width` is that of their states, and `reach` how many squares a side has positions for.
    """

    tensors = r"^(model\.)?(vision_tower|vision_embedder|embed_vision)\."

    def __init__(self, config: HFConfig, width: int, reach: int) -> None:
        super().__init__(config.image_token_id)
        vision, text = config.vision_config, config.text_config
        self.patch: int = vision.patch_size
        self.merge: int = vision.pooling_kernel_size
        if text.use_bidirectional_attention == "vision":
            self.bidirectional = _LARGEST[0] * _LARGEST[1]
        self._ends, self._reach = (config.boi_token_id, config.eoi_token_id), reach
        self.last_norm = Norm("", width, NormSpec(vision.rms_norm_eps, weight=False))
        self.out = Linear(width, {"model.embed_vision.embedding_projection": text.hidden_size})

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        patch, merge, processor = self.patch, self.merge, preprocessor.image_processor
        if (found := (processor.patch_size, processor.pooling_kernel_size)) != (patch, merge):
            raise ValueError(f"its patch and pooling sizes are {found}, not {(patch, merge)}")
        resized = preprocessor.resize(picture)
        columns, rows = map(int, np.max(resized["image_position_ids"][0], axis=0) + 1)
        if rows % merge or columns % merge or max(rows, columns) > self._reach * merge:
            sides = f"multiples of {merge} up to {self._reach * merge}"
            raise ValueError(f"it makes {rows} x {columns} patches, and the model takes {sides}")
        patches = np.asarray(resized["pixel_values"][0][: rows * columns], np.uint8)
        pixels = patches.reshape(rows, columns, patch, patch, 3).transpose(4, 0, 2, 1, 3)
        tokens = [self._ends[0], *[self.image_token] * (rows * columns // merge**2), self._ends[1]]
        return PreparedImage(tokens, {"pixels": pixels.reshape(1, 3, rows * patch, -1)})

    def largest_image(self) -> dict[str, NDArray[Any]]:
        return blank(*(min(each, self._reach) * self.merge * self.patch for each in _LARGEST))

    def windows_of(self, image: ImageInput, size: int) -> Tensor:
        """`[rows, columns, size * size * 3]`, with each pixel's channels together."""
        (patches,) = self.patches_of(image, size)
        return patches.mT.flatten(2).contiguous()

    def project(self, states: Tensor) -> Tensor:
        return self.out(self.last_norm(states).to(self.dtype))


class Gemma4Embedder(Gemma4Encoder):
    """The unified model's encoder, which has no blocks: it projects each square's pixels."""

    name = _EMBEDDER.removesuffix(".")

    def __init__(self, config: HFConfig) -> None:
        vision = config.vision_config
        super().__init__(config, vision.mm_embed_dim, vision.mm_posemb_size)
        inputs, width, norm = (
            3 * (self.patch * self.merge) ** 2,
            self.out.in_features,
            layer_norm(1e-5),
        )
        self.pixel_norm = Norm(_EMBEDDER + "patch_ln1", inputs, norm)
        self.dense = Linear(inputs, {_EMBEDDER + "patch_dense": width}, bias=True)
        self.patch_norm = Norm(_EMBEDDER + "patch_ln2", width, norm)
        self.position_norm = Norm(_EMBEDDER + "pos_norm", width, norm)
        self._table_shape = vision.mm_posemb_size, 2, width

    @property
    def weight_count(self) -> int:
        return 2 * int(np.prod(self._table_shape))

    def load(self, loader: Loader) -> None:
        super().load(loader)
        table = loader.vector(_EMBEDDER + "pos_embedding", *self._table_shape)
        self._by_column, self._by_row = table.unbind(1)

    def forward(self, image: ImageInput) -> Tensor:
        squares = self.windows_of(image, self.patch * self.merge)
        rows, columns, _ = squares.shape
        x = self.patch_norm(self.dense(self.pixel_norm(squares.flatten(0, 1))))
        x += (self._by_row[:rows, None] + self._by_column[:columns]).flatten(0, 1)
        return self.project(self.position_norm(x))


class ClippedLinear(Linear):
    """A layer of the tower, whose inputs and outputs are held within stored bounds if `clipped`."""

    def __init__(self, name: str, inputs: int, outputs: int, clipped: bool) -> None:
        super().__init__(inputs, {f"{name}.linear": outputs})
        self.name = name
        self._clipped = clipped

    def load(self, loader: Loader) -> None:
        super().load(loader)
        ends = ("input_min", "input_max", "output_min", "output_max") if self._clipped else ()
        self._bounds = [loader.vector(f"{self.name}.{end}").item() for end in ends]

    def forward(self, x: Any, into: Any = None) -> Any:
        if not self._clipped:
            return super().forward(x)
        out: Any = super().forward(x.clamp(*self._bounds[:2]))
        return out.clamp_(*self._bounds[2:])


class ClippedAttention(Mixer):
    """The tower's attention: every head is normalised, and scores are not scaled."""

    def __init__(self, builder: BlockBuilder, clipped: bool) -> None:
        super().__init__()
        a, names, prefix = builder.architecture, builder.names, builder.prefix
        width = a.heads * a.head_size
        self.qkv = nn.ModuleList(
            ClippedLinear(prefix + name, a.hidden_size, width, clipped) for name in names.qkv
        )
        self.norms = nn.ModuleList(builder.norm(name, a.head_size) for name in names.head_norms)
        self.norms.append(Norm("", a.head_size, NormSpec(a.norm.eps, weight=False)))
        self.out = ClippedLinear(prefix + names.attention_out, width, a.hidden_size, clipped)
        self._shape = -1, a.heads, a.head_size

    def forward(self, x: ops.Rows, batch: Any) -> Tensor:
        layout: Layout = batch
        query, key, value = (
            norm(linear(x).view(-1, self._shape[2])).view(self._shape)
            for linear, norm in zip(self.qkv, self.norms, strict=True)
        )
        # Each half of a head has its own pairs, and the kernel's are half a head apart.
        query, key = (x.unflatten(2, (2, 2, -1)).transpose(2, 3).flatten(2) for x in (query, key))
        return self.out(attend(query, key, value, layout, scale=1.0))


class ClippedMLP(nn.Module):
    """The tower's gated MLP."""

    def __init__(self, builder: BlockBuilder, clipped: bool) -> None:
        super().__init__()
        a, names, prefix = builder.architecture, builder.names, builder.prefix
        sizes = a.hidden_size, a.intermediate_size
        self.gate, self.up = (ClippedLinear(prefix + name, *sizes, clipped) for name in names.up)
        self.down = ClippedLinear(prefix + names.down, sizes[1], sizes[0], clipped)
        self._activation = a.activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.apply_gate(self.up(x), self.gate(x), self._activation))


class Gemma4Tower(Gemma4Encoder):
    """Sandwich blocks over all patches, and then the mean of each square."""

    name = _TOWER.removesuffix(".")

    def __init__(self, config: HFConfig) -> None:
        vision = config.vision_config
        width, heads = vision.hidden_size, vision.num_attention_heads
        super().__init__(
            config, width, vision.position_embedding_size // vision.pooling_kernel_size
        )
        if (kv_heads := vision.num_key_value_heads) != heads:
            raise unsupported("the tower's num_key_value_heads", kv_heads, f"its {heads} heads")
        a = like_original_transformer(
            max_length=0,
            layers=vision.num_hidden_layers,
            hidden_size=width,
            intermediate_size=vision.intermediate_size,
            heads=heads,
            eps=vision.rms_norm_eps,
            activation=activation_of(vision.hidden_activation),
        )
        a = replace(a, head_size=vision.head_dim, norm=NormSpec(vision.rms_norm_eps))
        self._frequencies = inverse_frequencies(vision, a.head_size // 2)
        self._table_shape = 2, vision.position_embedding_size, width
        self._standardizes: bool = vision.standardize
        self.patches = Linear(3 * self.patch**2, {_TOWER + "patch_embedder.input_proj": width})
        clipped = vision.use_clipped_linears
        mlp = partial(ClippedMLP, clipped=clipped)
        mixer = partial(ClippedAttention, clipped=clipped)
        self.stack = EncoderStack(a, _NAMES, SandwichBlock, mlp, mixer)

    @property
    def weight_count(self) -> int:
        return 2 * int(np.prod(self._table_shape))

    def load(self, loader: Loader) -> None:
        super().load(loader)
        table = loader.vector(
            _TOWER + "patch_embedder.position_embedding_table", *self._table_shape
        )
        self._by_column, self._by_row = table
        if self._standardizes:
            names = _TOWER + "std_bias", _TOWER + "std_scale"
            self._mean, self._scale = (loader.vector(name, table.shape[2]) for name in names)

    def forward(self, image: ImageInput) -> Tensor:
        pixels = self.windows_of(image, self.patch)
        grid = rows, columns = pixels.shape[:2]
        x = self.patches(2 * (pixels.flatten(0, 1) - 0.5))
        x += (self._by_row[:rows, None] + self._by_column[:columns]).flatten(0, 1)
        row, column = np.indices(grid).reshape(2, -1)
        layout = grid_layout(column, row, self._frequencies, self._frequencies, self.device)
        squares = in_squares(self.stack(x, layout).unflatten(0, grid), self.merge)
        # In float32, as these outgrow float16.
        pooled = squares.mean(1, dtype=torch.float32) * squares.shape[2] ** 0.5
        return self.project((pooled - self._mean) * self._scale if self._standardizes else pooled)


def encoder_of(config: HFConfig) -> Gemma4Encoder | None:
    """A model's image encoder, if it has one."""
    if getattr(config, "vision_config", None) is None:
        return None
    return (Gemma4Embedder if config.model_type == "gemma4_unified" else Gemma4Tower)(config)
