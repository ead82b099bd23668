"""Image processors for Pillow, where transformers has only those that need torchvision."""

import math
from itertools import product
from typing import Any

import transformers
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import PILImageResampling, SizeDict


class MuseProcessor(PilBackend):  # type: ignore[misc]
    """Scales an image to whole squares of patches, and to at most `max_image_tokens` of those."""

    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    resample = PILImageResampling.LANCZOS
    image_mean = image_std = 0.5
    patch_size, merge_size, max_image_tokens = 14, 2, 4096

    def resize(self, image: Any, size: Any, resample: Any = None, **_: Any) -> Any:
        height, width = image.shape[-2:]
        side, most = self.patch_size * self.merge_size, self.max_image_tokens
        rows, columns = height / side, width / side
        if rows * columns > most:
            aspect = columns / rows
            rows = (most / aspect) ** 0.5
            columns = rows * aspect
        # Of equally good grids, as a square has, the model's own processor takes a set's first.
        near = set(product(*((math.floor(each), math.ceil(each)) for each in (rows, columns))))
        fitting = [grid for grid in near if 0 < grid[0] * grid[1] <= most]
        fitting = fitting or [(max(round(rows), 1), max(round(columns), 1))]
        rows, columns = min(fitting, key=lambda grid: abs(grid[0] / grid[1] - height / width))
        return super().resize(image, SizeDict(height=rows * side, width=columns * side), resample)

    def _validate_preprocess_kwargs(self, **settings: Any) -> None:
        super()._validate_preprocess_kwargs(**settings | {"do_resize": False})  # It has no `size`.


def stand_in(name: str) -> Any:
    """The class for the name that transformers' own would have, or None."""
    if name == "Gemma4UnifiedImageProcessorPil":  # It scales an image as the other sizes' does.
        return transformers.Gemma4ImageProcessorPil
    return MuseProcessor if name == "MuseGlimmerImageProcessorPil" else None
