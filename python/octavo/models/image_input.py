"""The form in which an image travels from the frontend to a vision tower."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray


class Preprocessor(Protocol):
    """What the frontend lends a family, with which to prepare a picture."""

    settings: Mapping[str, Any]
    """Those of the whole processor: processor_config.json, if there is one."""
    image_processor: Any
    """transformers' image processor for Pillow, with the user's settings."""

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer."""

    def resize(self, picture: Any, **keywords: Any) -> Mapping[str, Any]:
        """The image processor's output, with pixels left as whole numbers from 0 to 255."""

    def encode(self, text: str) -> list[int]:
        """A text's tokens, with no special ones added."""


class PreparedImage(NamedTuple):
    """A picture as a family wants it."""

    tokens: list[int]
    """What replaces its placeholder. Each `image_token` among them takes one embedding."""
    arrays: Mapping[str, ArrayLike]
    """The tower's inputs. Pixels should be `uint8`, which `ImageInput.normalized` widens."""
    grid: tuple[int, int] | None = None
    """The rows and columns of its embeddings, if the decoder's positions follow them."""


class Array(Struct, frozen=True, array_like=True):
    """A NumPy array, as a message can carry it."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @staticmethod
    def of(values: ArrayLike) -> "Array":
        array = np.asarray(values)
        return Array(array.dtype.str, array.shape, array.tobytes())


class ImageInput(Struct):
    """The arrays of a `PreparedImage`, and how its image processor would normalise the pixels."""

    arrays: dict[str, Array]
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)

    def __getitem__(self, name: str) -> NDArray[Any]:
        """One of the arrays, which is read-only."""
        array = self.arrays[name]
        return np.frombuffer(array.data, array.dtype).reshape(array.shape)

    def normalized(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        """`[3, ...]` pixels in float32, rounded just as the image processor rounds them."""
        mean, deviation = (np.array(x, np.float32)[:, None] for x in (self.mean, self.deviation))
        levels = ((np.arange(256) * self.scale).astype(np.float32) - mean) / deviation
        by_channel = zip(np.broadcast_to(levels, (3, 256)), pixels, strict=True)
        return np.stack([table[channel] for table, channel in by_channel])
