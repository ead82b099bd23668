"""Readers turn a prompt into what one kind of model takes: tokens, images, a source."""

from octavo.core.options import EngineOptions
from octavo.frontend.inputs.processors.text import Reader
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.model import InputEncoder, Model
from octavo.weights.repository import LoadError


def open_reader(model: Model, options: EngineOptions, tokenizer: Tokenizer | None) -> Reader:
    """It imports only what this model needs."""
    encoder = next((each for each in model.modules() if isinstance(each, InputEncoder)), None)
    reads = encoder.reads if encoder else None
    if reads == "images":
        from octavo.frontend.inputs.processors.images import ImageReader

        return ImageReader(model, options, tokenizer)
    if options.media.mm_processor_kwargs:
        raise LoadError("mm_processor_kwargs is for models that take images; leave it out")
    if reads == "text":
        from octavo.frontend.inputs.processors.encoder_decoder import TextSourceReader

        return TextSourceReader(model, options, tokenizer)
    if reads == "audio":
        from octavo.frontend.inputs.processors.speech import SpeechReader

        return SpeechReader(model, options, tokenizer)
    return Reader(model, options, tokenizer)
