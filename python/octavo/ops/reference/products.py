"""The references of linear layers and their adapters."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.ops.lora import Pair, Segments
from octavo.ops.quant.weights import Weight, dequantize
from octavo.ops.reference.rowwise import activate
from octavo.ops.rowwise import Activation


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    activation: Activation = "identity",
    *,
    gated: bool = False,
) -> Tensor:
    """`pack_linear` and `linear` in one."""
    y = F.linear(x.double(), dequantize(weight).double(), None if bias is None else bias.double())
    return activate(y, activation, gated=gated).to(x.dtype)


def grouped_linear(x: Tensor, matrices: Sequence[Weight]) -> Tensor:
    """`pack_grouped` and `grouped_linear` in one."""
    return torch.stack([linear(x[:, group], matrix) for group, matrix in enumerate(matrices)], 1)


Adapters = Sequence[Sequence[Pair | None]]
"""The stand-in for an `AdapterBank`: the pairs that were written to each slot."""


def lora_shrink(x: Tensor, adapters: Adapters, segments: Segments) -> Tensor:
    """The result has NaN wherever the op leaves it uninitialised."""
    widest = max(sum(len(pair[0]) for pair in pairs if pair) for pairs in adapters)
    low = torch.full((len(x), widest), torch.nan)
    for rows, _, ranks, (a, _) in _adapted_parts(adapters, segments):
        low[rows, ranks] = (x[rows].double() @ a.double().T).float()
    return low


def lora_lookup(ids: Tensor, adapters: Adapters, segments: Segments) -> Tensor:
    entries = next(pair[0].shape[1] for pairs in adapters for pair in pairs if pair)
    return lora_shrink(F.one_hot(ids.long(), entries), adapters, segments)


def lora_expand(
    out: Tensor, low: Tensor, adapters: Adapters, segments: Segments, parts: Sequence[int]
) -> None:
    for rows, index, ranks, (_, b) in _adapted_parts(adapters, segments):
        part = out.split(list(parts), dim=1)[index]
        part[rows] = (part[rows] + low[rows, ranks].double() @ b.double().T).to(out.dtype)


def _adapted_parts(
    adapters: Adapters, segments: Segments
) -> Iterator[tuple[Tensor, int, slice, Pair]]:
    """For each pair: its slot's tokens, the number of its part, and its columns of `low`."""
    for slot, pairs in enumerate(adapters):
        rows, first = segments.rows[segments.starts[slot] : segments.starts[slot + 1]].long(), 0
        for index, pair in enumerate(pairs):
            if pair:
                yield rows, index, slice(first, first + len(pair[0])), pair
                first += len(pair[0])
