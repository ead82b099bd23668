"""A decoder that takes a vision tower's embeddings."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.layers.linear import Linear
from octavo.layers.splice import Splice
from octavo.models.architecture import Architecture, Names, biases
from octavo.models.blocks.transformer import Stream
from octavo.models.config.hf import HFConfig, unsupported
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama
from octavo.models.vision.tower import VisionTower

LLAVA_NAMES = Names(
    base="language_model.model.",
    head="language_model.lm_head",
    respelled={
        r"^model\.language_model\.": "language_model.model.",
        r"^lm_head\.": "language_model.lm_head.",
        r"^model\.(?=vision_tower|multi_modal_projector)": "",
        r"^vision_tower\.vision_model\.": "vision_tower.",
    },
)
"""The names in LLaVA's checkpoints, which Gemma 3 and Mistral 3 have kept."""
LLAVA_TENSORS = r"^(model\.)?(vision_tower|multi_modal_projector)\."
"""`VisionTower.tensors` for those checkpoints."""


class VisionLanguageModel(Decoder):
    """A decoder in whose input a tower's embeddings replace the images' tokens.

    Without a `tower` it is a plain decoder. If the tower is `bidirectional`, that holds in the
    blocks numbered `both_ways`, or by default in all. The other `options` are those of `Decoder`.
    """

    def __init__(
        self,
        a: Architecture,
        names: Names,
        tower: VisionTower | None,
        both_ways: Iterable[int] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(a, names, **options)
        if tower is None:
            return
        self.tower = tower
        self.splice = Splice(tower.deepstack)
        self.first_stage_blocks = tower.deepstack
        self.longest_span = tower.bidirectional
        if tower.bidirectional:
            self._see_both_ways(range(a.layers) if both_ways is None else both_ways, True)
        for layer in tower.modules():
            if isinstance(layer, Linear):
                layer.role = "exact"

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        return self.splice(x) if hasattr(self, "splice") else x

    def run_blocks(self, residual: Tensor, batch: Batch) -> Stream:
        if not (hasattr(self, "splice") and self.splice.depth):
            return super().run_blocks(residual, batch)
        branch = None
        for layer, block in enumerate(self.blocks):
            residual, branch = block(residual, branch, batch)
            self.splice.add_after(layer, residual)
        return residual, branch

    def drop_tower(self) -> None:
        if not hasattr(self, "tower"):
            return
        unread = f"|{self.tower.tensors}"
        self.names = replace(self.names, ignored=self.names.ignored + unread)
        self.ignored_tensors = re.compile(self.ignored_tensors.pattern + unread)
        self.first_stage_blocks = self.longest_span = 0
        self._see_both_ways(range(len(self.blocks)), False)
        del self.tower, self.splice

    def _see_both_ways(self, blocks: Iterable[int], within_images: bool) -> None:
        for layer in (each for number in blocks for each in self.blocks[number].modules()):
            if isinstance(layer, PagedAttention):
                layer.bidirectional_spans = within_images


def llama_beside(config: HFConfig, max_length: int | None) -> Architecture:
    """The architecture of a config's `text_config`, which must be a Llama's."""
    text = config.text_config
    if text.model_type != "llama":
        raise unsupported("the language model", text.model_type, "llama")
    return like_llama(
        text,
        max_length,
        tied_head=config.tie_word_embeddings,
        **biases(text.attention_bias, text.mlp_bias),
    )
