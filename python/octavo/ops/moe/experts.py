"""A mixture of experts: all the experts' MLPs at once, on weights packed for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.moe.routing import MAX_EXPERTS, moe_align_block_size
from octavo.ops.moe.tiles import TILES, Tile, choose_tile
from octavo.ops.packing.fragments import plain_slabs
from octavo.ops.quant.weights import Weight, to_panels
from octavo.ops.rowwise import Activation, native_activation, new_rows
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C

Packing = tuple[Any, ...]
"""The arguments that describe a matrix to its kernel. The last is its inputs' order, or None."""


@dataclass(frozen=True)
class PackedExperts:
    """The result of `pack_experts`. Each tensor of `up` and `down` has a first axis of experts."""

    count: int
    width: int
    inner: int
    up: Packing
    down: Packing
    gated: bool = True

    @property
    def codes(self) -> str:
        """How a GPU holds the weights: `plain`, or a name of `_C.Codes`."""
        _, scales, _, codes, *_ = self.up
        return "plain" if scales is None else codes.name

    @property
    def kind(self) -> str:
        """The key for tuned tiles: all that the best one depends on, but the number of pairs."""
        return f"{self.count}x{self.width}x{self.inner}-{self.codes}" + (
            "" if self.gated else "-ungated"
        )

    def rounding_inputs(self) -> "PackedExperts":
        """The same experts, with the freedom of `PackedLinear.rounding_inputs`."""

        def rounding(packing: Packing) -> Packing:
            is_bfloat = packing[1] is _C.Encoding.plain and packing[0].dtype == torch.bfloat16
            return (packing[0], _C.Encoding.bfloat, None) if is_bfloat else packing

        return replace(self, up=rounding(self.up), down=rounding(self.down))


def pack_experts(
    count: int,
    gate_up: Callable[[int], Weight],
    down: Callable[[int], Weight],
    *,
    gated: bool = True,
) -> PackedExperts:
    """Pack `count` MLPs, dense or quantised, asking for one matrix at a time.

    `gate_up(expert)` is `[2 * I, width]`, with the gate first, and `down(expert)` is `[width, I]`.
    Unless `gated`, there is no gate: an MLP is `down(activation(up(x)))`.
    """
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"there must be from 1 to {MAX_EXPERTS} experts, not {count}")
    (inner, width), first = _stack(count, gate_up, halves=2 if gated else 1)
    shape, second = _stack(count, down, halves=1)
    if shape != [width, inner]:
        raise ValueError(f"down must have shape {[width, inner]} to follow gate_up, not {shape}")
    return PackedExperts(count, width, inner, first, second, gated)


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    weights: Tensor,
    ids: Tensor,
    activation: Activation = "silu",
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    tile: Tile | None = None,
    num_tokens: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its `ids` of `weight * down(activation(gate(x)) * up(x))`.

    `x` is as for `linear`, and `weights` and `ids` are as `topk_softmax` gives them. `shared` is
    the output of an expert that every token has. It joins the sum with the weight
    `sigmoid(shared_gate)`, which is `[tokens, 1]`, or else with a weight of one. `tile` overrides
    the choice of a GPU kernel.

    `num_tokens` is one int32 in a GPU's memory. The rows from there on are padding: no expert is
    read for them, and their results are left uninitialised.
    """
    if x.shape[1:] != (experts.width,):
        raise ValueError(f"x must have shape [*, {experts.width}], not {list(x.shape)}")
    if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:1]:
        raise ValueError(f"weights and ids must both have shape [{len(x)}, top_k]")
    out, function = new_rows(x, experts.width), native_activation(activation)
    hidden = torch.empty(ids.numel(), experts.inner, dtype=x.dtype, device=x.device)
    if not is_gpu(x.device):
        if tile or num_tokens is not None:
            raise ValueError("only a GPU takes a tile, or num_tokens")
        layers = *experts.up, *experts.down, function, experts.gated
        _C.fused_moe(out, x, weights, ids, *layers, shared, shared_gate, hidden)
        return out

    tile = tile or choose_tile(x.device, experts.kind, ids.numel(), experts.count)
    pairs, owners, _ = moe_align_block_size(ids, tile.tokens, experts.count, num_tokens=num_tokens)
    tickets = ids.new_empty(len(x), -(-experts.width // TILES[0].rows))

    def multiply(products: Tensor, inputs: Tensor, packing: Packing, *combining: Any) -> None:
        *matrix, order = packing
        if order is not None:  # Each expert has its own, so each pair needs a row of its own.
            columns = order[ids.clamp(0, experts.count - 1)].long()
            rows = inputs.unflatten(0, (len(x), 1 if inputs is x else ids.shape[1]))
            inputs = rows.expand(*ids.shape, -1).gather(2, columns).flatten(0, 1)
        common = pairs, owners, *tile, tickets, function, experts.gated
        _C.expert_matmul(products, inputs, *matrix, *common, *combining)

    multiply(hidden, x, experts.up, None, None, None, None)
    products = new_rows(hidden, experts.width)
    multiply(products, hidden, experts.down, out, weights, shared, shared_gate)
    return out


def _stack(count: int, read: Callable[[int], Weight], halves: int) -> tuple[list[int], Packing]:
    """The shape of one half of a matrix, and all the matrices packed."""
    orders = []
    for expert in range(count):
        weight = read(expert)
        if len(weight.shape) != 2 or 0 in weight.shape or len(weight) % halves:
            raise ValueError(f"an expert's matrix cannot have shape {list(weight.shape)}")
        *packing, order = _pack(weight, halves)
        form = weight.shape, [(p.shape, p.dtype) if isinstance(p, Tensor) else p for p in packing]
        if expert == 0:
            first_form = form
            stacks = [_new_stack(count, p) if isinstance(p, Tensor) else p for p in packing]
        if form != first_form:
            raise ValueError(f"experts 0 and {expert} differ in shape, dtype or quantisation")
        for stack, part in zip(stacks, packing, strict=True):
            if isinstance(part, Tensor):
                stack[expert] = part
        orders.append(order)
    depth = weight.shape[1]
    return [len(weight) // halves, depth], (*stacks, _stack_orders(orders, depth))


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


def _new_stack(count: int, item: Tensor) -> Tensor:
    shape = count, *item.shape
    return item.new_empty(shape) if is_gpu(item.device) else streamed_zeros(shape, item.dtype)


def _pack(weight: Weight, halves: int) -> Packing:
    if not is_gpu(weight.device):
        # On the heap: among huge pages, a temporary would stay as long as its neighbours.
        return to_panels(weight, halves, torch.zeros)
    if isinstance(weight, Tensor):
        return plain_slabs(weight, halves), None, None, _C.Codes.uint8, 0, None
    packed = weight.to_fragments(halves == 2, allow_sparse=False)
    return *packed.arguments, packed.order
