"""Low-rank adapters, many in one batch. `csrc/core/lora_ops.h` has the layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.memory import lazy_zeros
from octavo.ops.runtime.native import _C

Pair = tuple[Tensor, Tensor]
"""An adapter's A, `[rank, in]`, and its B, `[out, rank]`, with the scale folded in."""

_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Segments(NamedTuple):
    """A batch's tokens, grouped by adapter: `rows[starts[s] : starts[s + 1]]` use slot `s`.

    No token is listed twice. Both tensors are int32, and kernels read them from memory, so a graph
    may replay with new contents.
    """

    rows: Tensor
    starts: Tensor


class _Part(NamedTuple):
    """A row of a bank's `table`. See `LoraPart` in `csrc/core/lora_ops.h`."""

    column: int
    width: int
    first: int
    rank: int
    line: int


@dataclass(frozen=True)
class AdapterBank:
    """One layer's LoRA matrices at fixed addresses, with a slot for each loaded adapter.

    On a CPU, a slot takes memory only for the ranks that have been written to it.
    """

    a: Tensor
    b: Tensor
    table: Tensor
    max_rank: int
    in_features: int
    parts: tuple[int, ...]
    lookup: bool

    @classmethod
    def allocate(
        cls,
        slots: int,
        max_rank: int,
        in_features: int,
        parts: Sequence[int],
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        *,
        lookup: bool = False,
    ) -> "AdapterBank":
        """Empty slots for a layer whose outputs are `parts` of these widths, side by side.

        With `lookup` the layer is an embedding, and `in_features` is its vocabulary.
        """
        if not parts or min(slots, max_rank, in_features, *parts) < 1:
            raise ValueError("slots, max_rank, in_features and every part must be at least 1")
        if dtype not in _DTYPES:
            raise ValueError(f"adapters must be float32, bfloat16 or float16, not {dtype}")
        a, b, table = _shapes(slots, max_rank, in_features, parts)
        down, up = (lazy_zeros(shape, dtype, torch.device(device)) for shape in (a, b))
        places = torch.zeros(table, dtype=torch.int32, device=device)
        return cls(down, up, places, max_rank, in_features, (*parts,), lookup)

    @staticmethod
    def bytes_of(
        slots: int, max_rank: int, in_features: int, parts: Sequence[int], dtype: torch.dtype
    ) -> int:
        """The memory of a bank with every slot full."""
        a, b, table = map(math.prod, _shapes(slots, max_rank, in_features, parts))
        return (a + b) * dtype.itemsize + table * torch.int32.itemsize

    def write(self, slot: int, pairs: Sequence[Pair | None]) -> None:
        """Replace a slot's adapter with these CPU tensors, or None for a part without one."""
        self._check(slot, pairs)
        places, column, first, line = [], 0, 0, 0
        for width, pair in zip(self.parts, pairs, strict=True):
            rank = len(pair[0]) if pair else 0
            places.append(_Part(column, width, first, rank, line))
            if pair:
                line += _pack(self.b[slot, line:], pair[1])
            column, first = column + width, first + rank
        if stacked := [pair[0].to(self.a.dtype) for pair in pairs if pair]:
            _pack(self.a[slot].flatten(0, 1), torch.cat(stacked))
        self.table[slot] = torch.tensor(places, dtype=torch.int32)

    def _check(self, slot: int, pairs: Sequence[Pair | None]) -> None:
        if not 0 <= slot < len(self.table):
            raise ValueError(f"slot must be from 0 to {len(self.table) - 1}, not {slot}")
        if len(pairs) != len(self.parts):
            raise ValueError(f"give a pair or None for each of {len(self.parts)} parts")
        for index, (width, pair) in enumerate(zip(self.parts, pairs, strict=True)):
            if not pair:
                continue
            a, b = (list(matrix.shape) for matrix in pair)
            if a[1:] != [self.in_features] or b != [width, a[0]]:
                raise ValueError(
                    f"part {index} needs A [rank, {self.in_features}] and B [{width}, rank], "
                    f"not {a} and {b}"
                )
            if not 1 <= a[0] <= self.max_rank:
                raise ValueError(f"a rank must be from 1 to {self.max_rank}, not {a[0]}")


def lora_shrink(x: Tensor, bank: AdapterBank, segments: Segments) -> Tensor:
    """`x @ A.T` in float32, with each listed token's own A. `x` is as for `linear`.

    A row starts with its adapter's parts, side by side. The rest of it, and the rows of tokens
    that are not listed, are uninitialised.
    """
    if bank.lookup:
        raise ValueError("this bank is an embedding's; use lora_lookup")
    if x.shape[1:] != (bank.in_features,):
        raise ValueError(f"x must have shape [*, {bank.in_features}], not {list(x.shape)}")
    low = _new_low(x, bank)
    _C.lora_shrink(low, x, bank.a, bank.table, *segments)
    return low


def lora_lookup(ids: Tensor, bank: AdapterBank, segments: Segments) -> Tensor:
    """`lora_shrink` for an embedding: column `ids[token]` of A. `ids` is int32."""
    if not bank.lookup:
        raise ValueError("this bank is a linear layer's; use lora_shrink, or allocate with lookup")
    low = _new_low(ids, bank)
    _C.lora_lookup(low, ids, bank.in_features, bank.a, bank.table, *segments)
    return low


def lora_expand(out: Tensor, low: Tensor, bank: AdapterBank, segments: Segments) -> None:
    """Add `low @ B.T` to the listed tokens' rows of `out`, which is `[tokens, sum(parts)]`.

    A row's result does not depend on the other rows.
    """
    if out.shape[1:] != (sum(bank.parts),):
        raise ValueError(f"out must have shape [*, {sum(bank.parts)}], not {list(out.shape)}")
    _C.lora_expand(out, low, bank.b, bank.table, *segments)


def _new_low(like: Tensor, bank: AdapterBank) -> Tensor:
    width = bank.a.shape[1] * _C.PANEL
    return torch.empty(*like.shape[:1], width, dtype=torch.float32, device=like.device)


def _panels(outputs: int) -> int:
    return int(-(-outputs // _C.PANEL))


def _even(depth: int) -> int:
    return depth + depth % 2


def _shapes(slots: int, rank: int, depth: int, parts: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes of a bank's `a`, `b` and `table`."""
    return [
        (slots, _panels(len(parts) * rank), _even(depth), _C.PANEL),
        (slots, sum(map(_panels, parts)) * _even(rank), _C.PANEL),
        (slots, len(parts), len(_Part._fields)),
    ]


def _pack(lines: Tensor, matrix: Tensor) -> int:
    """Write a matrix as panels to the first of `lines`, and return how many it took."""
    matrix = matrix.to(lines.dtype).contiguous()
    padding = 0, matrix.shape[1] % 2, 0, -len(matrix) % _C.PANEL
    if any(padding):
        matrix = pad(matrix, padding)
    count = matrix.numel() // _C.PANEL
    target, source = lines[:count].flatten(), matrix.flatten()
    if lines.dtype == torch.bfloat16 or is_gpu(lines.device):  # A pair of k moves as one word.
        word = torch.int64 if lines.dtype == torch.float32 else torch.int32
        target = target.view(word)
        source = (source.clone() if source.storage_offset() % 2 else source).view(word)
    panels = source.view(_panels(len(matrix)), _C.PANEL, -1).mT
    target.view(panels.shape).copy_(panels)
    return int(count)
