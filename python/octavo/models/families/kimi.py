"""Kimi K2.5 and K2.6: DeepSeek-V3's decoder behind a tower."""

from dataclasses import replace

import torch

from octavo.models.config.hf import HFConfig, unsupported
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.mtp import with_head_past_the_last
from octavo.models.families.deepseek import deepseek_parts
from octavo.models.vision.decoder import VisionLanguageModel
from octavo.models.vision.kimi import RESPELLED, KimiTower
from octavo.weights.checkpoint import Checkpoint, Files
from octavo.weights.repository import Repository

_DECODER = {
    r"^language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
    r"^model\.blocks\.": "model.layers.",  # As transformers saves them, along with the tower's.
}


class Kimi(VisionLanguageModel):
    """A model whose tower also loads from the tensors that transformers makes of its own."""

    def open_checkpoint(
        self, repository: Repository, dtype: torch.dtype, device: torch.device
    ) -> Checkpoint:
        checkpoint = super().open_checkpoint(repository, dtype, device)
        if hasattr(self, "tower") and isinstance(checkpoint, Files):
            assert isinstance(self.tower, KimiTower)
            checkpoint.convert(self.tower.fuse_projections)
        return checkpoint


def kimi_k25(config: HFConfig, max_length: int | None) -> Decoder:
    text = config.text_config
    if text.model_type != "deepseek_v3":
        raise unsupported("the language model", text.model_type, "deepseek_v3, kimi_k2")
    a, names, branches = deepseek_parts(text, max_length)
    a = replace(a, tied_head=config.tie_word_embeddings)
    names = replace(names, respelled={**names.respelled, **_DECODER, **RESPELLED})
    model = Kimi(a, names, KimiTower(config, a.max_length), **branches)
    return with_head_past_the_last(model, text, **branches)


ARCHITECTURES = {
    "KimiK25ForConditionalGeneration": kimi_k25,
    "Kimi_K25ForConditionalGeneration": kimi_k25,
}
