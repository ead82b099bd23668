"""LLaVA-1.5: the states of one of CLIP's layers, through a small MLP."""

from dataclasses import replace

import torch
from torch import Tensor

from octavo import ops
from octavo.layers.embedding import Positions
from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.models.blocks.encoders import EncoderStack
from octavo.models.blocks.mlp import MLP
from octavo.models.config.hf import HFConfig, activation_of, unsupported
from octavo.models.vision.decoder import (
    LLAVA_NAMES,
    LLAVA_TENSORS,
    VisionLanguageModel,
    llama_beside,
)
from octavo.models.vision.tiled import TOWER_NAMES, TiledTower, tower_architecture
from octavo.weights.loader import Loader

_BASE = "vision_tower."


class QuickGeluMLP(MLP):
    """An MLP with CLIP's activation, `x * sigmoid(1.702 * x)`: SiLU between two scalings."""

    def forward(self, x: ops.Rows) -> Tensor:
        return self.down(ops.activate(self.up(x).mul_(1.702), "silu").div_(1.702))


class ClassAndPositions(Positions):
    """CLIP's positions, with the constant class embedding added to the first of them at load."""

    @property
    def names(self) -> list[str]:
        return [_BASE + "embeddings"]

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.table = self.table.float()
        self.table[0] += loader.vector(_BASE + "embeddings.class_embedding", self.shape[1])


class ClipTower(TiledTower):
    """CLIP's blocks up to `vision_feature_layer`, then LLaVA's two-layer projector."""

    tensors = LLAVA_TENSORS

    def __init__(self, config: HFConfig) -> None:
        vision, layer = config.vision_config, config.vision_feature_layer
        if vision.model_type != "clip_vision_model":
            raise unsupported("the vision tower", vision.model_type, "clip_vision_model")
        outputs = range(vision.num_hidden_layers + 1)  # The embeddings, and each layer's.
        if not isinstance(layer, int) or not -len(outputs) <= layer < len(outputs):
            raise unsupported("vision_feature_layer", layer, "the number of one layer")
        super().__init__(config, _BASE + "embeddings.patch_embedding", bias=False)
        quick = vision.hidden_act == "quick_gelu"
        activation = "identity" if quick else activation_of(vision.hidden_act)
        a = tower_architecture(vision, outputs[layer], activation)
        names = replace(TOWER_NAMES, base=_BASE, final_norm="")
        width, inner = a.hidden_size, config.text_config.hidden_size
        self.tile_tokens = self.grid**2 + (config.vision_feature_select_strategy == "full")
        self.positions = ClassAndPositions(
            _BASE + "embeddings.position_embedding", self.grid**2 + 1, width
        )
        self.norm = Norm(_BASE + "pre_layrnorm", width, a.norm)
        self.stack = EncoderStack(a, names, mlp=QuickGeluMLP if quick else MLP)
        bias, activation = config.multimodal_projector_bias, config.projector_hidden_act
        first, second = ({f"multi_modal_projector.linear_{i}": inner} for i in (1, 2))
        self.up = Linear(width, first, bias=bias, activation=activation_of(activation))
        self.down = Linear(inner, second, bias=bias)
        later = "".join(rf"|encoder\.layers\.{i}" for i in outputs[a.layers : -1])
        self.unread = rf"^vision_tower\.(post_layernorm{later})\."

    def encode_tile(self, patches: Tensor) -> Tensor:
        x = torch.cat([torch.zeros_like(patches[:1]), patches])
        self.positions.add_to(x, torch.arange(len(x), dtype=torch.int32, device=x.device))
        return self.down(self.up(self.stack(self.norm(x))[-self.tile_tokens :]))


def llava(config: HFConfig, max_length: int | None) -> VisionLanguageModel:
    tower = ClipTower(config)
    names = replace(LLAVA_NAMES, ignored=rf"\.(inv_freq|position_ids)$|{tower.unread}")
    return VisionLanguageModel(llama_beside(config, max_length), names, tower)


ARCHITECTURES = {"LlavaForConditionalGeneration": llava}
