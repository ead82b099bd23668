"""What every vision tower has in common."""

from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from octavo.models.image_input import Array, ImageInput, PreparedImage, Preprocessor
from octavo.models.info import ImageEncoderInfo
from octavo.models.model import InputEncoder


class VisionTower(InputEncoder):
    """An image encoder. A family writes `prepare`, `forward` and `largest_image`.

    `prepare` runs in the frontend, on a tower without weights. The rest runs on one image at a
    time, outside the step's graph, and may use any torch op.
    """

    tensors: str
    """A pattern for the names of the tower's tensors, which go unread if it is left out."""
    deepstack = 0
    """How many of the decoder's first blocks get further embeddings added to their output."""
    bidirectional = 0
    """If an image's tokens see each other both ways, the most of them in a row; or else 0."""

    def __init__(self, image_token: int, placeholder: int | None = None) -> None:
        super().__init__()
        self.image_token = image_token
        self.placeholder = image_token if placeholder is None else placeholder

    def prepare(self, picture: Any, preprocessor: Preprocessor) -> PreparedImage:
        """The tokens and arrays for an upright RGB Pillow image.

        Raises `ValueError` if the image processor's settings do not suit the tower.
        """
        raise NotImplementedError

    def forward(self, image: ImageInput) -> Tensor:
        """`[embeddings, (1 + deepstack) * hidden_size]`, with the decoder's input first."""
        raise NotImplementedError

    def largest_image(self) -> dict[str, NDArray[Any]]:
        """The arrays that take the most memory to encode."""
        raise NotImplementedError

    def describe(self) -> ImageEncoderInfo:
        return ImageEncoderInfo(
            placeholder=self.placeholder,
            image_token=self.image_token,
            bidirectional=self.bidirectional > 0,
            prepare=self.prepare,
        )

    def encode(self, data: bytes) -> Tensor:
        return self(msgspec.msgpack.decode(data, type=ImageInput))

    def largest_input(self) -> bytes:
        arrays = {name: Array.of(each) for name, each in self.largest_image().items()}
        return msgspec.msgpack.encode(ImageInput(arrays))

    def patches_of(self, image: ImageInput, size: int) -> Iterator[Tensor]:
        """Each of "pixels", `[tiles, 3, height, width]`, as `[rows, columns, 3, size^2]`."""
        for tile in image["pixels"]:
            rows, columns = tile.shape[1] // size, tile.shape[2] // size
            pixels = image.normalized(tile[:, : rows * size, : columns * size])
            windows = pixels.reshape(3, rows, size, columns, size).transpose(1, 3, 0, 2, 4)
            yield self.as_activations(windows).flatten(3)


def blank(height: int, width: int) -> dict[str, NDArray[Any]]:
    """The arrays of a black image of one tile."""
    return {"pixels": np.zeros((1, 3, height, width), np.uint8)}


def check_patches(preprocessor: Preprocessor, patch: int, merge: int) -> None:
    """Raise unless the image processor cuts a picture as the tower does."""
    processor = preprocessor.image_processor
    if (found := (processor.patch_size, processor.merge_size)) != (patch, merge):
        raise ValueError(f"its patch_size and merge_size are {found}, not {(patch, merge)}")


def count_squares(pixels: NDArray[Any], side: int) -> tuple[int, int]:
    """The rows and columns of squares in `[tiles, 3, height, width]`, which they must fill."""
    height, width = pixels.shape[2:]
    if height % side or width % side:
        raise ValueError(f"its sides, {(height, width)}, are not multiples of {side}")
    return height // side, width // side


def in_squares(patches: Tensor, side: int) -> Tensor:
    """`[rows, columns, width]` patches as `[squares, side * side, width]`, each in row order."""
    rows, columns, width = patches.shape
    squares = patches.view(rows // side, side, columns // side, side, width).transpose(1, 2)
    return squares.reshape(-1, side * side, width)
