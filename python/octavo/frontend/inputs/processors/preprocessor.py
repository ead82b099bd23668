"""transformers' image processor, which scales and cuts pictures as a model was trained on them."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.image_input import Array, ImageInput, PreparedImage
from octavo.weights.repository import LoadError


class PillowPreprocessor:
    """A `Preprocessor` on transformers' classes for Pillow. They need no torchvision, and round
    alike everywhere. `tokenizer` raises if there is none, which only some families mind.
    """

    def __init__(
        self, values: dict[str, Any], overrides: dict[str, Any], tokenizer: Callable[[], Tokenizer]
    ) -> None:
        self.image_processor = _image_processor(values, overrides)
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


def _image_processor(values: dict[str, Any], overrides: dict[str, Any]) -> Any:
    import transformers

    from octavo.frontend.inputs.processors.stand_ins import stand_in

    name = str(values.get("image_processor_type")).removesuffix("Fast").removesuffix("Pil") + "Pil"
    name = name.replace("Qwen2_5_VL", "Qwen2VL")  # A name that early fine-tunes were saved with.
    if (kind := getattr(transformers, name, None) or stand_in(name)) is None:
        raise LoadError(f"transformers has no {name}, which the model needs; upgrade it")
    known = {*dir(kind), *kind.valid_kwargs.__annotations__}
    if unknown := [key for key in overrides if key not in known]:
        raise LoadError(f"{name} has no setting {unknown[0]}; take it out of mm_processor_kwargs")
    if "size" in overrides:  # Qwen's older names for its bounds would win over it.
        values = {key: values[key] for key in values.keys() - {"min_pixels", "max_pixels"}}
    try:
        return kind.from_dict(deepcopy(values | overrides))  # Some change what they are given.
    except (TypeError, ValueError) as error:
        raise LoadError(f"{name} refuses its settings: {error}") from None
