"""Input processors: each turns a prompt into the tokens and media that one kind of model takes."""

from octavo.core.options import EngineOptions
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.info import AudioEncoderInfo, ImageEncoderInfo, ModelInfo, TextEncoderInfo
from octavo.weights.repository import LoadError


def create_processor(
    model: ModelInfo, options: EngineOptions, tokenizer: Tokenizer | None
) -> InputProcessor:
    """The processor for a model. The libraries for other kinds of media are not imported."""
    if isinstance(model.encoder, ImageEncoderInfo):
        from octavo.frontend.inputs.processors.images import ImageProcessor

        return ImageProcessor(model, options, tokenizer)
    if options.media.mm_processor_kwargs:
        raise LoadError("mm_processor_kwargs is for models that take images; leave it out")
    if isinstance(model.encoder, TextEncoderInfo):
        from octavo.frontend.inputs.processors.encoder_decoder import TextToTextProcessor

        return TextToTextProcessor(model, options, tokenizer)
    if isinstance(model.encoder, AudioEncoderInfo):
        from octavo.frontend.inputs.processors.speech import SpeechProcessor

        return SpeechProcessor(model, options, tokenizer)
    return InputProcessor(model, options, tokenizer)
