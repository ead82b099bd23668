"""transformers' image processor, which scales and cuts pictures as a model was trained on them."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.config.processors import image_processor_of
from octavo.models.image_input import Array, ImageInput, PreparedImage


class PillowPreprocessor:
    """A `Preprocessor` on transformers' classes for Pillow. They need no torchvision, and round
    alike everywhere. `tokenizer` raises if there is none, which only some families mind.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        values: dict[str, Any],
        overrides: dict[str, Any],
        tokenizer: Callable[[], Tokenizer],
    ) -> None:
        self.settings = settings
        self.image_processor = image_processor_of(values, overrides)
        self._tokenizer = tokenizer

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer().hf

    def resize(self, picture: Any, **keywords: Any) -> Mapping[str, Any]:
        return self.image_processor([picture], do_rescale=False, do_normalize=False, **keywords)

    def encode(self, text: str) -> list[int]:
        return self._tokenizer().encode(text, False)

    def input_of(self, prepared: PreparedImage) -> ImageInput:
        """A picture's arrays, with what the tower needs in order to normalise them."""
        image = ImageInput({name: Array.of(each) for name, each in prepared.arrays.items()})
        processor = self.image_processor
        if processor.do_rescale:
            image.scale = processor.rescale_factor
        if processor.do_normalize:
            image.mean = np.ravel(processor.image_mean).tolist()
            image.deviation = np.ravel(processor.image_std).tolist()
        return image
