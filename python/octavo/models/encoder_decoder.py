"""Encoder-decoder models, whose decoder attends in each block to a request's encoded source."""

import re
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from octavo import ops
from octavo.layers.attention import CrossAttention
from octavo.layers.base import Batch
from octavo.models.architecture import Architecture, Names
from octavo.models.blocks.branch import Mixer
from octavo.models.blocks.builder import BlockBuilder
from octavo.models.blocks.encoders import like_original_transformer
from octavo.models.blocks.transformer import Block, MakeMixer, MakeMLP, Stream
from octavo.models.config.hf import HFConfig, activation_of
from octavo.models.config.rope import resolve_length
from octavo.models.decoder import Decoder
from octavo.models.model import InputEncoder, Model
from octavo.weights.repository import LoadError

DECODER_NAMES = Names(
    base="model.decoder.",
    attention_norm="self_attn_layer_norm",
    attention_out="self_attn.out_proj",
    mlp_norm="final_layer_norm",
    up=("fc1",),
    down="fc2",
    final_norm="layer_norm",
    ignored=r"\.version$",
)
"""The names that BART and Whisper share."""


class SourceEncoder(InputEncoder):
    """The encoder of an encoder-decoder model."""

    max_length: int
    """The most states that the encoder makes."""


class CrossAttentionMixer(Mixer):
    """A decoder block's attention to the encoder's states."""

    def __init__(self, builder: BlockBuilder) -> None:
        super().__init__()
        a, width = builder.architecture, builder.architecture.hidden_size
        key_value = "encoder_attn.k_proj", "encoder_attn.v_proj"
        self.query = builder.linear("encoder_attn.q_proj", width, width, bias=True)
        self.key_value = builder.linear(key_value, width, width, width, bias=True)
        self.paged = CrossAttention(a.heads, a.head_size, name=builder.prefix + "encoder_attn")
        self.out = builder.linear("encoder_attn.out_proj", width, width, bias=True)

    def forward(self, x: ops.Rows, batch: Batch) -> Tensor:
        return self.out(self.paged(self.query(x), batch))


class CrossBlock(Block):
    """A pre-norm decoder block: self-attention, cross-attention, then the MLP."""

    def __init__(self, builder: BlockBuilder, mixer: MakeMixer, mlp: MakeMLP) -> None:
        super().__init__(builder, mixer, mlp)
        self.cross_norm = builder.norm("encoder_attn_layer_norm")
        self.cross = CrossAttentionMixer(builder)

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.cross_norm(residual, self.mix(residual, branch, batch))
        return residual, self.feed_forward(residual, self.cross(x, batch))


class PostNormCrossBlock(CrossBlock):
    """A `CrossBlock` in which each norm follows its branch."""

    def forward(self, residual: Tensor, branch: Tensor | None, batch: Batch) -> Stream:
        x = self.mixer_norm(residual, self.mixer(residual, batch))
        x = self.cross_norm(x, self.cross(x, batch))
        return self.mlp_norm(x, self.mlp(x)), None


class EncoderDecoder(Model):
    """An encoder and a decoder.

    The model holds a `Decoder` and is not one, so that parallelism and LoRA, which know nothing of
    an encoder, refuse it.
    """

    base_prefix = "model."

    def __init__(self, encoder: SourceEncoder, decoder: Decoder) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.vocab_size, self.hidden_size = decoder.vocab_size, decoder.hidden_size
        self.max_length, self.max_source_length = decoder.max_length, encoder.max_length
        self.respelled, self.tied = decoder.respelled, decoder.tied
        self.ignored_tensors: re.Pattern[str] = decoder.ignored_tensors

    def forward(self, batch: Batch) -> Tensor:
        return self.decoder(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.decoder.logits(hidden)

    def write_source(self, data: bytes, slots: Tensor) -> None:
        states = self.encoder.encode(data)
        for branch in self.modules():
            if isinstance(branch, CrossAttentionMixer):
                branch.paged.write(branch.key_value(states), slots[branch.paged.group])

    def drop_head(self) -> None:
        raise LoadError('an encoder-decoder model cannot embed; pass runner="generate"')


def encoder_and_decoder(
    config: HFConfig, positions: int, max_length: int | None, **overrides: Any
) -> tuple[Architecture, Architecture]:
    """The two architectures of a config that names its settings as BART's does."""
    encoder, decoder = (
        like_original_transformer(
            vocab_size=config.vocab_size,
            max_length=resolve_length(
                SimpleNamespace(max_position_embeddings=positions), max_length
            ),
            layers=getattr(config, f"{half}_layers"),
            hidden_size=config.d_model,
            intermediate_size=getattr(config, f"{half}_ffn_dim"),
            heads=getattr(config, f"{half}_attention_heads"),
            eps=1e-5,
            activation=activation_of(config.activation_function),
            learned_positions=positions,
            **overrides,
        )
        for half in ("encoder", "decoder")
    )
    return encoder, replace(decoder, tied_head=config.tie_word_embeddings)
