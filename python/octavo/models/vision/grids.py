"""Rotary positions in two dimensions, for towers that take an image of any size."""

import numpy as np
import torch
from numpy.typing import NDArray

from octavo.models.blocks.encoders import Layout
from octavo.models.config.hf import HFConfig, rope_parameters_of, unsupported


def inverse_frequencies(vision: HFConfig, channels: int) -> NDArray[np.float32]:
    """Radians per patch, for each pair of so many channels."""
    parameters = rope_parameters_of(vision)
    if (kind := parameters.get("rope_type", "axial")) not in ("axial", "default"):
        raise unsupported("the tower's rope_type", kind, "axial")
    exponents = torch.arange(0, channels, 2, dtype=torch.float32) / channels
    return (1 / parameters.get("rope_theta", 10000.0) ** exponents).numpy()


def grid_layout(
    rows: NDArray[np.int_],
    columns: NDArray[np.int_],
    by_row: NDArray[np.float32],
    by_column: NDArray[np.float32],
    device: torch.device,
) -> Layout:
    """The layout in which a head's first pairs turn with a patch's row, and the rest its column."""
    places = rows.astype(np.float32), columns.astype(np.float32)
    angles = np.hstack([np.outer(places[0], by_row), np.outer(places[1], by_column)])
    return Layout(torch.from_numpy(np.hstack([np.cos(angles), np.sin(angles)])).to(device))


def by_window(rows: int, columns: int, side: int) -> tuple[NDArray[np.int_], list[tuple[int, int]]]:
    """A grid's cells, numbered in row order, sorted into square windows; and `Layout.windows`."""
    row, column = np.indices((rows, columns))
    window = (row // side * columns + column // side).ravel()
    sizes = np.bincount(window)[window]  # Those at the edges are smaller.
    runs = zip(*np.unique(sizes, return_counts=True), strict=True)
    return np.lexsort((window, sizes)), [(int(total // size), int(size)) for size, total in runs]
