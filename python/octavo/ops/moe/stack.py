"""Packs the same matrix of each expert into tensors with a first axis of experts."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.moe.grouped import pack_fp8
from octavo.ops.packing.fragments import plain_rows
from octavo.ops.quant.weights import Weight, to_panels
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C

Packing = tuple[Any, ...]
"""The arguments that describe a matrix to its kernel. The last is its inputs' order, or None."""


class Stack:
    """`count` matrices, which are packed as they are added. A gated one has two `halves`.

    With `fp8`, they are packed for FP8 inputs.
    """

    shape: list[int]
    """That of one half of a matrix."""

    def __init__(self, count: int, halves: int, fp8: bool = False) -> None:
        self._count, self._halves, self._fp8 = count, halves, fp8
        self._panels: Tensor | None = None
        self._stacks: list[Any] = []
        self._orders: list[Tensor | None] = []

    def add(self, weight: Weight) -> None:
        if len(weight.shape) != 2 or 0 in weight.shape or len(weight) % self._halves:
            raise ValueError(f"an expert's matrix cannot have shape {list(weight.shape)}")
        expert, on_gpu = len(self._orders), is_gpu(weight.device)
        if on_gpu:
            *packing, order = pack_fp8(weight) if self._fp8 else _pack_for_gpu(weight, self._halves)
        else:
            *packing, order = to_panels(weight, self._halves, self._zeros)
        form = weight.shape, [(p.shape, p.dtype) if isinstance(p, Tensor) else p for p in packing]
        if expert == 0:
            self.shape, self._form = [len(weight) // self._halves, weight.shape[1]], form
            self._stacks = (
                _new_stacks(self._count, packing) if on_gpu else [self._panels, *packing[1:]]
            )
        if form != self._form:
            raise ValueError(f"experts 0 and {expert} differ in shape, dtype or quantisation")
        for target, part in zip(self._stacks, packing, strict=True):
            if on_gpu and isinstance(part, Tensor):
                target[expert] = part
        self._orders.append(order)

    def packing(self) -> Packing:
        """All the matrices, once the last has been added."""
        return *self._stacks, _stack_orders(self._orders, self.shape[1])

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The next expert's place among a CPU's panels, so that none need be copied."""
        if self._panels is None:
            self._panels = streamed_zeros((self._count, *shape), dtype)
        own = self._panels[len(self._orders)]
        # An expert that is unlike the first is refused once it is packed.
        return own if (own.shape, own.dtype) == (shape, dtype) else torch.zeros(shape, dtype=dtype)


def _stack_orders(orders: list[Tensor | None], depth: int) -> Tensor | None:
    """The experts' input orders as one tensor, if any has one.

    Some may have none: act-order leaves an expert as it is if no calibration token reached it.
    """
    given = [order for order in orders if order is not None]
    if not given:
        return None
    natural = torch.arange(depth, dtype=torch.int32, device=given[0].device)
    padding = 0 if is_gpu(natural.device) else -1
    length = max(map(len, given))
    rows = (natural if order is None else order for order in orders)
    return torch.stack([pad(row, (0, length - len(row)), value=padding) for row in rows])


def _new_stacks(count: int, packing: list[Any]) -> list[Any]:
    return [p.new_empty(count, *p.shape) if isinstance(p, Tensor) else p for p in packing]


def _pack_for_gpu(weight: Weight, halves: int) -> Packing:
    if isinstance(weight, Tensor):
        return plain_rows(weight, halves), None, None, _C.Codes.uint8, 0, None
    packed = weight.to_fragments(halves == 2, allow_sparse=False)
    return *packed.arguments, packed.order
