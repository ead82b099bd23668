"""GLM-5's tower: Qwen's design, with normalised heads and clamped SwiGLUs."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from octavo import ops
from octavo.layers.convolution import Convolution
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm, NormSpec, layer_norm
from octavo.models.architecture import biases
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.encoders import FullAttention, attend
from octavo.models.blocks.mlp import ClampedMLP, clamp_of
from octavo.models.config.hf import HFConfig
from octavo.models.image_input import ImageInput, PreparedImage, Preprocessor
from octavo.models.vision.qwen import TOWER_NAMES, QwenTower

_NAMES = replace(
    TOWER_NAMES, head_norms=("attn.q_norm", "attn.k_norm"), final_norm="post_layernorm"
)


class NormedAttention(FullAttention):
    """An encoder's attention with an RMSNorm of each query and key head."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__(builder)
        size = builder.architecture.head_size
        self.query_norm, self.key_norm = (builder.norm(n, size) for n in builder.names.head_norms)

    def forward(self, x: ops.Rows, batch: Any) -> Tensor:
        query, key, value = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        query = self.query_norm(query.flatten(0, 1)).view_as(query)
        key = self.key_norm(key.flatten(0, 1)).view_as(key)
        return self.out(attend(query, key, value, batch, query.shape[2] ** -0.5))


class GlmTower(QwenTower):
    """A convolution makes one embedding of each square of patches, and two MLPs follow."""

    def __init__(self, config: HFConfig, max_length: int) -> None:
        vision = config.vision_config
        clamp = clamp_of(vision)
        super().__init__(
            config,
            max_length,
            _NAMES,
            bias=True,
            mixer=NormedAttention,
            mlp=partial(ClampedMLP, clamp=clamp),
            norm=NormSpec(vision.rms_norm_eps),
            **biases(vision.attention_bias, mlp=vision.attention_bias),
        )
        width, inner = vision.out_hidden_size, vision.projection_intermediate_size
        window, name = (vision.hidden_size, self.merge, self.merge), _NAMES.base + "merger."
        self.clamp = clamp
        self.downsample = Convolution(_NAMES.base + "downsample", window, width)
        self.projection = Linear(width, {name + "proj": width})
        self.norm = Norm(name + "post_projection_norm", width, layer_norm(1e-5))
        self.up = Linear(width, {name + "gate_proj": inner, name + "up_proj": inner})
        self.down = Linear(inner, {name + "down_proj": width})

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        """The decoder has no rotary positions that could follow the grid."""
        return super().prepare(picture, preprocessor)._replace(grid=None)

    def forward(self, image: ImageInput) -> Tensor:
        patches, square = self.embed_patches(image), self.merge**2
        rows, columns, width = patches.shape
        states = self.stack(*self.arrange(patches, np.arange(rows * columns // square)))
        merged = self.downsample(states.view(-1, square, width).mT.flatten(1))
        x = ops.activate(self.norm(self.projection(merged)), "gelu")
        return self.down(ops.clamped_swiglu(self.up(x), *self.clamp))
