"""The choice of a GPU's grouped GEMM: from a file, as timed at the start, or by a rule."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple

import torch

from octavo.ops.runtime import choices, invariance
from octavo.ops.runtime.native import _C


class Tile(NamedTuple):
    """What one GPU block computes: so many tokens by so many rows of a weight."""

    tokens: int
    rows: int


TILES = [Tile(*tile) for tile in _C.EXPERT_TILES]

CUTLASS: Final = "cutlass"
Tiling = Tile | Literal["cutlass"]
"""A tile of Octavo's own kernel, or Hopper's grouped GEMM."""

Tuning = dict[str, dict[str, dict[int, Tiling]]]
"""The best tiles by device name, then by `PackedExperts.kind`, then by number of pairs."""

_IN_ORDER = Tile(64, 128)  # From this one on, no warps split K, so all give the same bits.


def choose_tile(
    device: torch.device, kind: str, pairs: int, experts: int, cutlass: bool = False
) -> Tiling:
    """The kernel for so many pairs. `cutlass` says whether that is one of the options."""
    if invariance.required():
        return TILES[max(TILES.index(_fitting(pairs, experts)), TILES.index(_IN_ORDER))]
    if tuned := from_file(device, kind):
        best = tuned[min(tuned, key=lambda size: max(size, pairs) / max(min(size, pairs), 1))]
        if cutlass or best != CUTLASS:
            return best
    return choices.choose(kind, pairs, [*likely_tiles(pairs, experts, cutlass), *TILES])


def likely_tiles(pairs: int, experts: int, cutlass: bool) -> list[Tiling]:
    """The options that are worth timing, with the rule's first."""
    own = _fitting(pairs, experts)
    at = TILES.index(own)
    tiles: list[Tiling] = [own, *TILES[max(at - 1, 0) : at], *TILES[at + 1 : at + 2]]
    if not cutlass:
        return tiles
    # CUTLASS copies its inputs and outputs once more, which pays only when arithmetic is the limit.
    return [CUTLASS, *tiles] if pairs >= 128 * experts else [*tiles, CUTLASS]


def from_file(device: torch.device, kind: str) -> dict[int, Tiling] | None:
    """What `tools/tune_moe.py` has measured for such experts, if anything."""
    path = os.environ.get("OCTAVO_MOE_TILES")
    return read_tuning(Path(path)).get(device_name(device), {}).get(kind) if path else None


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "emulator"


@cache
def read_tuning(path: Path) -> Tuning:
    try:
        return {
            name: {
                kind: {int(pairs): _named(tile) for pairs, tile in best.items()}
                for kind, best in kinds.items()
            }
            for name, kinds in json.loads(path.read_bytes()).items()
        }
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(
            f"cannot read tiles from {path} ({error}). Write the file again with "
            f"tools/tune_moe.py, or unset OCTAVO_MOE_TILES."
        ) from None


def _named(entry: Any) -> Tiling:
    return CUTLASS if entry == CUTLASS else TILES[TILES.index(Tile(*entry))]


def _fitting(pairs: int, experts: int) -> Tile:
    """An expert that overflows its tile streams its weights twice, so leave room for busy ones."""
    return next((tile for tile in TILES if tile.tokens * experts >= 1.5 * pairs), Tile(128, 128))
