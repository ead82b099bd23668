"""What the frontend needs to know of a model, as plain values: no layers and no tensors."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from octavo.models.config.pooling import Pooling
from octavo.models.image_input import PreparedImage, Preprocessor


class ImageEncoderInfo(Struct, frozen=True, kw_only=True):
    """A vision tower. The `data` of each image that it encodes is an `ImageInput`."""

    placeholder: int
    """The token that stands for an image in a prompt."""
    image_token: int
    """The token that then stands for each of the image's embeddings."""
    bidirectional: bool
    """Whether those tokens see each other both ways."""
    prepare: Callable[[Any, Preprocessor], PreparedImage]
    """Gives a Pillow image's tokens, and the tower's inputs."""
    refusal: str | None = None
    """If the tower is not loaded, the error for a prompt with images."""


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
