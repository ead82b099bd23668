"""The choice of tile for a GPU's grouped GEMM: as `tools/tune_moe.py` measured, or by a rule."""

import json
import os
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from octavo.ops.runtime.native import _C


class Tile(NamedTuple):
    """What one GPU block computes: so many tokens by so many rows of a weight."""

    tokens: int
    rows: int


TILES = [Tile(*tile) for tile in _C.EXPERT_TILES]

Tuning = dict[str, dict[str, dict[int, Tile]]]
"""The best tiles by device name, then by `PackedExperts.kind`, then by number of pairs."""


def choose_tile(device: torch.device, kind: str, pairs: int, experts: int) -> Tile:
    path = os.environ.get("OCTAVO_MOE_TILES")
    if path and (tuned := read_tuning(Path(path)).get(device_name(device), {}).get(kind)):
        return tuned[min(tuned, key=lambda size: max(size, pairs) / max(min(size, pairs), 1))]
    # An expert that overflows its tile streams its weights twice, so leave room for busy ones.
    return next((tile for tile in TILES if tile.tokens * experts >= 1.5 * pairs), Tile(128, 128))


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "emulator"


@cache
def read_tuning(path: Path) -> Tuning:
    try:
        return {
            name: {
                kind: {int(pairs): TILES[TILES.index(Tile(*tile))] for pairs, tile in best.items()}
                for kind, best in kinds.items()
            }
            for name, kinds in json.loads(path.read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"cannot read tiles from {path} ({error}). Write the file again with "
            f"tools/tune_moe.py, or unset OCTAVO_MOE_TILES."
        ) from None
