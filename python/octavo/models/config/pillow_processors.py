"""Image processors for Pillow, where transformers has only those that need torchvision."""

import math
from itertools import product
from typing import Any

import numpy as np
import transformers
from transformers.image_processing_backends import PilBackend
from transformers.image_utils import PILImageResampling, SizeDict

from octavo.models.config.hf import unsupported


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


class KimiProcessor(PilBackend):  # type: ignore[misc]
    """Shrinks an image to about `max_patches`, and pads it with black to whole squares of them.

    The `max_height` of its `size` is the most patches on either side.
    """

    do_resize = do_rescale = do_normalize = do_convert_rgb = True
    resample = PILImageResampling.BICUBIC
    image_mean = image_std = 0.5
    size = {"max_height": 512, "max_width": 512}  # noqa: RUF012
    patch_size, merge_size, max_patches = 14, 2, 16384

    def resize(self, image: Any, size: Any, resample: Any = None, **_: Any) -> Any:
        sides, longest = image.shape[-2:], size.max_height * self.patch_size
        patches = math.prod(max(side // self.patch_size, 1) for side in sides)
        scale = min(1, math.sqrt(self.max_patches / patches), longest / max(sides))
        height, width = (min(max(int(side * scale), 1), longest) for side in sides)
        image = super().resize(image, SizeDict(height=height, width=width), resample)
        square = self.patch_size * self.merge_size
        return np.pad(image, [(0, 0), (0, -height % square), (0, -width % square)])


def in_transformers_terms(values: dict[str, Any]) -> dict[str, Any]:
    """The settings of a processor that was published as code of its own, as Kimi's was."""
    if "image_processor_type" in values or not isinstance(
        own := values.get("media_proc_cfg"), dict
    ):
        return values
    refused = {"fixed_output_tokens", "transparent_bg_config"}
    if stated := [name for name in sorted(refused) if own.get(name)]:
        raise unsupported(stated[0], own[stated[0]], "an image processor without it")
    names = {"in_patch_limit": "max_patches", "merge_kernel_size": "merge_size"}
    names |= {name: name for name in ("patch_size", "image_mean", "image_std")}
    settings = {names[name]: value for name, value in own.items() if name in names}
    if side := own.get("patch_limit_on_one_side"):
        settings["size"] = {"max_height": side, "max_width": side}
    return settings | {"image_processor_type": "Kimi_K25ImageProcessor"}


def stand_in(name: str) -> Any:
    """The class for the name that transformers' own would have, or None."""
    if name == "Gemma4UnifiedImageProcessorPil":  # It scales an image as the other sizes' does.
        return transformers.Gemma4ImageProcessorPil
    own = {
        "MuseGlimmerImageProcessorPil": MuseProcessor,
        "Kimi_K25ImageProcessorPil": KimiProcessor,
    }
    return own.get(name)
