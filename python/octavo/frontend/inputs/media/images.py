"""Images in any form, to upright RGB pixels."""

from io import BytesIO
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from octavo.core.validation import InvalidValue

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
# Processors that scale the short side up would make gigabytes of a thinner image.
_MAX_ASPECT = 200


def open_picture(given: Any, max_pixels: int) -> Image.Image:
    """An upright RGB image, from the bytes of a file, a Pillow image, or an array of `uint8`."""
    try:
        image = _opened(given)
        _check_size(*image.size, max_pixels)  # Only the header has been read.
        return _as_rgb(ImageOps.exif_transpose(image))
    except InvalidValue:
        raise
    except Image.DecompressionBombError:
        raise InvalidValue("it has too many pixels (max_image_pixels); scale it down") from None
    except UnidentifiedImageError:
        raise InvalidValue("it is not a PNG, JPEG, WebP or GIF file; convert it") from None
    except Exception as error:  # Each decoder fails in its own way.
        raise InvalidValue(f"it cannot be decoded ({error}); save it again") from None


def _opened(given: Any) -> Image.Image:
    if isinstance(given, bytes):
        return Image.open(BytesIO(given), formats=_FORMATS)
    if isinstance(given, np.ndarray) and given.dtype == np.uint8:
        return Image.fromarray(given)
    if not isinstance(given, Image.Image):
        raise InvalidValue(
            f"expected a Pillow image, an array of uint8, a file's bytes or a URL, not "
            f"{type(given).__name__}"
        )
    return given


def _check_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise InvalidValue(
            f"{width} x {height} is over {max_pixels} pixels (max_image_pixels); scale it down"
        )
    if max(width, height, 1) > _MAX_ASPECT * min(width, height):
        raise InvalidValue(f"{width} x {height} is thinner than 1 to {_MAX_ASPECT}; crop it")


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16 bits of grey, which `convert` would clip to white.
        image = Image.fromarray((np.asarray(image).clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # Shown on white, as the hidden pixels are often black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
