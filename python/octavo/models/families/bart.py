"""BART: the original encoder-decoder, with learned positions and one table of embeddings."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from octavo.layers.base import Batch, Layer
from octavo.layers.embedding import Embedding, Positions
from octavo.layers.norm import Norm
from octavo.models.architecture import Architecture
from octavo.models.blocks.encoders import EncoderStack
from octavo.models.blocks.transformer import PostNormBlock
from octavo.models.config.hf import HFConfig, refuse_settings, unsupported
from octavo.models.decoder import Decoder
from octavo.models.encoder_decoder import (
    DECODER_NAMES,
    EncoderDecoder,
    PostNormCrossBlock,
    SourceEncoder,
    encoder_and_decoder,
)
from octavo.models.info import TextEncoderInfo
from octavo.weights.loader import Loader

NAMES = replace(
    DECODER_NAMES,
    final_norm="",
    respelled={r"^(model\.)?(shared|(en|de)coder\.embed_tokens)\.": "model.decoder.embed_tokens."},
)


class LogitBias(Layer):
    """A bias on the logits. Checkpoints in which it is all zeros may leave it out."""

    name = "final_logits_bias"

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    @property
    def weight_count(self) -> int:
        return self.size

    def load(self, loader: Loader) -> None:
        stored = loader.checkpoint.peek(self.name) is not None
        self.bias = loader.vector(self.name, 1, self.size) if stored else None

    def forward(self, logits: Tensor) -> Tensor:
        return logits if self.bias is None else logits.add_(self.bias)


class BartEncoder(SourceEncoder):
    """BART's text encoder, which shares the decoder's token embedding."""

    def __init__(self, a: Architecture, embedding: Embedding) -> None:
        super().__init__()
        base, width = "model.encoder.", a.hidden_size
        self.max_length = a.learned_positions
        self.embedding = embedding
        self.positions = Positions(
            base + NAMES.positions, a.learned_positions, width, a.position_offset
        )
        self.norm = Norm(base + "layernorm_embedding", width, a.norm)
        self.stack = EncoderStack(a, replace(NAMES, base=base), PostNormBlock)

    def describe(self) -> TextEncoderInfo:
        return TextEncoderInfo()

    def encode(self, data: bytes) -> Tensor:
        tokens = torch.tensor(np.frombuffer(data, np.int32), device=self.device)
        x = self.embedding.lookup(tokens)
        self.positions.add_to(x, torch.arange(len(x), dtype=torch.int32, device=x.device))
        return self.stack(self.norm(x))

    def largest_input(self) -> bytes:
        return np.zeros(self.max_length, np.int32).tobytes()


class BartDecoder(Decoder):
    """A post-norm decoder, with a norm on its embeddings and a bias on its logits."""

    def __init__(self, a: Architecture) -> None:
        super().__init__(a, NAMES, block=PostNormCrossBlock)
        self.embedding_norm = Norm(NAMES.base + "layernorm_embedding", a.hidden_size, a.norm)
        self.logit_bias = LogitBias(a.vocab_size)

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding_norm(super().embed(batch))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.logit_bias(super().logits(hidden))


def bart(config: HFConfig, max_length: int | None) -> EncoderDecoder:
    refuse_settings(config, "normalize_before", "add_final_layer_norm")
    if not config.tie_word_embeddings:
        raise unsupported("tie_word_embeddings", False, "true, for BART")
    encoder, decoder = encoder_and_decoder(
        config,
        config.max_position_embeddings,
        max_length,
        position_offset=2,
        embedding_scale=config.d_model**0.5 if config.scale_embedding else 1.0,
    )
    model = BartDecoder(decoder)
    return EncoderDecoder(BartEncoder(encoder, model.embedding), model)


ARCHITECTURES = {"BartForConditionalGeneration": bart, "BartModel": bart}
