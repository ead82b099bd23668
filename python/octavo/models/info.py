"""What the frontend needs to know of a model, as plain values: no layers and no tensors."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct

from octavo.models.config.pooling import Pooling

Encode = Callable[[str], list[int]]
"""Tokenises a text, adding no special tokens."""


class ImageEncoderInfo(Struct, frozen=True, kw_only=True):
    """A vision tower. The `data` of each image that it encodes is a `Tiles`."""

    placeholder: int
    """The token that stands for an image, and then for each of the image's embeddings."""
    tile_side: int
    """In pixels."""
    tile_tokens: int
    """How many embeddings a tile becomes."""
    processor_kwargs: Mapping[str, Any]
    """Keywords for each call of transformers' image processor."""
    expand_placeholder: Callable[[list[int], Any, Encode], list[int]]
    """Gives an image's tokens, from one tile's tokens and the image processor's output."""


class TextEncoderInfo(Struct, frozen=True):
    """The encoder of a model like BART. Its `data` is int32 token ids."""


class AudioEncoderInfo(Struct, frozen=True):
    """The encoder of a model like Whisper. Its `data` is a float32 log-mel spectrum."""

    spectrum_shape: tuple[int, int]
    """Mel bands and frames."""


EncoderInfo = ImageEncoderInfo | TextEncoderInfo | AudioEncoderInfo


class ModelInfo(Struct, frozen=True, kw_only=True):
    """The facts that decide which prompts a model takes. `inspect_model` derives them."""

    vocab_size: int
    max_length: int
    max_source_length: int
    """The most states that the encoder of an encoder-decoder model makes; else 0."""
    num_token_types: int
    """How many token types the model embeds: usually 2 for BERT, and 0 for a model without any."""
    encoder: EncoderInfo | None
    """None if the model takes only tokens."""
    pooling: Pooling | None
    """None if the model generates."""
