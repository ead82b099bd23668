"""Reading a rank's rows of a table that is too large to hold twice, a piece at a time.

A checkpoint has it as `NAME.weight`, or cut by rows into `NAME.shard_N.weight`. FP8 has one scale
for all, `NAME.weight_scale`. NVFP4 has a `weight_scale` beside each `weight`, and one
`NAME.weight_scale_2`.
"""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from octavo.weights.checkpoint import Checkpoint
from octavo.weights.formats import Quantization, fp4
from octavo.weights.formats.base import FLOATS, Module
from octavo.weights.formats.fp8 import Fp8
from octavo.weights.repository import LoadError

_FP8 = torch.float8_e4m3fn
_PIECE_ELEMENTS = 1 << 26
_BLOCK = fp4.GROUP_SIZES[fp4.NVFP4]

ELEMENT_BYTES = {"float8_e4m3fn": 1.0, "nvfp4": 1 / 2 + 1 / _BLOCK}
"""What an element takes in a quantised table, by the name that configs have for its type."""


class Table(NamedTuple):
    """Some rows of a table, as `ops.gather_rows` takes them."""

    values: Tensor
    block_scales: Tensor | None = None
    scale: float = 1.0

    def as_stored(self, name: str, number: int) -> dict[str, Tensor]:
        """The tensors that `read_pieces` takes for shard `number` of the table `name`."""
        tensors, scale = {f"{name}.shard_{number}.weight": self.values}, "weight_scale"
        if self.block_scales is not None:
            tensors[f"{name}.shard_{number}.weight_scale"] = self.block_scales
            scale = "weight_scale_2"
        if number == 0 and self.values.dtype not in FLOATS:
            tensors[f"{name}.{scale}"] = torch.tensor(self.scale, dtype=torch.float32)
        return tensors


def stored_type(name: str, quantization: Quantization) -> str | None:
    """The key of `ELEMENT_BYTES` that a quantisation config gives a table, if any."""
    format = quantization.format
    if not isinstance(format, Fp8):  # The others' rules are for linear layers alone.
        return None
    scheme = format.scheme(f"{name}.shard_0") and format.scheme(name)
    return None if scheme is None else "nvfp4" if scheme == fp4.NVFP4 else "float8_e4m3fn"


def read_pieces(
    checkpoint: Checkpoint, name: str, rows: int, width: int, held: range
) -> Iterator[Table]:
    """The `held` rows of a `[rows, width]` table in order, as views of the files."""
    step = max(_PIECE_ELEMENTS // width, 1)
    if checkpoint.is_dummy:
        heights = (min(step, held.stop - start) for start in held[::step])
        yield from (Table(checkpoint.read(f"{name}.weight", height, width)) for height in heights)
        return
    first = 0
    for part in _parts(checkpoint, name, rows, width):
        _read(part, name, range(0))  # Another rank's part is checked too, and counts as read.
        own = range(max(held.start - first, 0), min(held.stop - first, part.rows))
        # Each piece has a view of its own, whose pages leave the process when it is dropped.
        for start in own[::step]:
            yield _read(part, name, range(start, min(start + step, own.stop)))
        first += part.rows


def join(
    pieces: Iterable[Table], rows: int, device: torch.device, floats: torch.dtype | None
) -> Table:
    """One table of `rows` rows. `floats` is its type if it is not quantised; None for as stored."""
    table, first = None, 0
    for piece in pieces:
        table = table or _empty_like(piece, rows, device, floats)
        own = slice(first, first := first + len(piece.values))
        table.values[own] = piece.values
        if table.block_scales is not None and piece.block_scales is not None:
            table.block_scales[own] = piece.block_scales
    assert table
    return table


def _empty_like(piece: Table, rows: int, device: torch.device, floats: torch.dtype | None) -> Table:
    def empty(like: Tensor) -> Tensor:
        dtype = floats if like.dtype in FLOATS else None
        return like.new_empty(rows, like.shape[1], dtype=dtype, device=device)

    scales = None if piece.block_scales is None else empty(piece.block_scales)
    return Table(empty(piece.values), scales, piece.scale)


def _parts(checkpoint: Checkpoint, name: str, rows: int, width: int) -> list[Module]:
    shards = (Module(checkpoint, f"{name}.shard_{number}") for number in count())
    stored = {s.name: s.peek("weight") for s in takewhile(lambda s: s.has("weight"), shards)}
    if not stored:
        return [Module(checkpoint, name, rows, width)]
    found = sum(len(each) for each in stored.values() if each.dim())
    if found != rows or len({each.dtype for each in stored.values()}) > 1:
        raise LoadError(
            f"{name} needs {rows} rows of one type, and its {len(stored)} shards have {found}. The "
            f"checkpoint is incomplete, or config.json describes another model."
        )
    return [Module(checkpoint, shard, len(each), width) for shard, each in stored.items()]


def _read(part: Module, name: str, own: range) -> Table:
    whole, rows = Module(part.checkpoint, name), slice(own.start, own.stop)
    if part.peek("weight").dtype == torch.uint8:
        codes = part.read("weight", [torch.uint8], part.rows, part.columns // 2)[rows]
        scales = _finite(part, "weight_scale", part.columns // _BLOCK, rows)
        return Table(codes, scales, float(whole.scales("weight_scale_2")))
    if part.peek("weight").dtype == _FP8:
        values = _finite(part, "weight", part.columns, rows)
        return Table(values, None, float(whole.scales("weight_scale")))
    return Table(part.read("weight", FLOATS, part.rows, part.columns)[rows])


def _finite(part: Module, suffix: str, width: int, rows: slice) -> Tensor:
    """Some rows of e4m3 values. Kernels would widen a NaN to a large number."""
    values = part.read(suffix, [_FP8], part.rows, width)[rows]
    if (values.view(torch.uint8) & 0x7F == 0x7F).any():
        raise part.error(suffix, "holds NaN")
    return values
