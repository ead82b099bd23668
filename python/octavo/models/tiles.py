"""The form in which an image travels from the frontend to a vision tower."""

from msgspec import Struct


class Tiles(Struct):
    """An image as square tiles. The tower normalises them, so they travel as bytes, not floats."""

    pixels: bytes
    """`[tiles, 3, side, side]`."""
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
