"""Readers turn a prompt into what one kind of model takes: tokens, images, a source."""

from octavo.core.options import EngineOptions
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.model import InputEncoder, Model
from octavo.weights.repository import LoadError


def create_processor(
    model: Model, options: EngineOptions, tokenizer: Tokenizer | None
) -> InputProcessor:
    """It imports only what this model needs."""
    encoder = next((each for each in model.modules() if isinstance(each, InputEncoder)), None)
    reads = encoder.reads if encoder else None
    if reads == "images":
        from octavo.frontend.inputs.processors.images import ImageProcessor

        return ImageProcessor(model, options, tokenizer)
    if options.media.mm_processor_kwargs:
        raise LoadError("mm_processor_kwargs is for models that take images; leave it out")
    if reads == "text":
        from octavo.frontend.inputs.processors.encoder_decoder import TextPairProcessor

        return TextPairProcessor(model, options, tokenizer)
    if reads == "audio":
        from octavo.frontend.inputs.processors.speech import SpeechProcessor

        return SpeechProcessor(model, options, tokenizer)
    return InputProcessor(model, options, tokenizer)
