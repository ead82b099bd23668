"""A mixture of experts: all the experts' MLPs at once, on weights packed for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.moe.routing import MAX_EXPERTS, moe_align_block_size
from octavo.ops.moe.tiles import TILES, Tile, choose_tile
from octavo.ops.packing.fragments import plain_slabs, row_order
from octavo.ops.packing.panels import pack_floats
from octavo.ops.quant.weights import Weight, to_panels
from octavo.ops.rowwise import Activation, native_activation, new_rows
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C

Packing = tuple[Any, ...]
"""The arguments that describe a matrix to its kernel. The last is its inputs' order, or None."""


class ClampedSwiGLU(NamedTuple):
    """The activation `g * sigmoid(alpha * g) * (u + beta)` of gated experts.

    `g` is the gate, cut off above at `limit`, and `u` is the up projection, cut off on both sides.
    """

    limit: float
    alpha: float = 1.0
    beta: float = 0.0


@dataclass(frozen=True)
class PackedExperts:
    """The result of `pack_experts`. Each tensor of `up` and `down` has a first axis of experts."""

    count: int
    width: int
    inner: int
    up: Packing
    down: Packing
    gated: bool = True
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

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
    biases: tuple[Tensor, Tensor] | None = None,
) -> PackedExperts:
    """Pack `count` MLPs, dense or quantised, asking for one matrix at a time.

    `gate_up(expert)` is `[2 * I, width]`, with the gate first, and `down(expert)` is `[width, I]`.
    Unless `gated`, there is no gate: an MLP is `down(activation(up(x)))`. `biases` are those of
    both matrices, `[count, their rows]`.
    """
    if not 1 <= count <= MAX_EXPERTS:
        raise ValueError(f"there must be from 1 to {MAX_EXPERTS} experts, not {count}")
    halves = 2 if gated else 1
    (inner, width), first = _stack(count, gate_up, halves)
    shape, second = _stack(count, down, halves=1)
    if shape != [width, inner]:
        raise ValueError(f"down must have shape {[width, inner]} to follow gate_up, not {shape}")
    packed = PackedExperts(count, width, inner, first, second, gated)
    if biases is None:
        return packed
    shapes, given = [[count, halves * inner], [count, width]], [list(b.shape) for b in biases]
    if given != shapes:
        raise ValueError(f"biases must have the shapes {shapes}, not {given}")
    up_bias, down_bias = (bias.to(first[0].device, torch.float32) for bias in biases)
    return replace(packed, up_bias=_pack_bias(up_bias, halves), down_bias=_pack_bias(down_bias, 1))


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    weights: Tensor,
    ids: Tensor,
    activation: Activation | ClampedSwiGLU = "silu",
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
    clamp = ClampedSwiGLU(0.0)
    if isinstance(activation, ClampedSwiGLU):
        if not activation.limit > 0:
            raise ValueError(f"limit must be positive, not {activation.limit}")
        activation, clamp = "silu", activation
    out, function = new_rows(x, experts.width), native_activation(activation)
    hidden = torch.empty(ids.numel(), experts.inner, dtype=x.dtype, device=x.device)
    if not is_gpu(x.device):
        if tile or num_tokens is not None:
            raise ValueError("only a GPU takes a tile, or num_tokens")
        layers = *experts.up, *experts.down, function, experts.gated
        biases = experts.up_bias, experts.down_bias
        _C.fused_moe(out, x, weights, ids, *layers, shared, shared_gate, hidden, *biases, *clamp)
        return out

    tile = tile or choose_tile(x.device, experts.kind, ids.numel(), experts.count)
    pairs, owners, _ = moe_align_block_size(ids, tile.tokens, experts.count, num_tokens=num_tokens)
    tickets = ids.new_empty(len(x), -(-experts.width // TILES[0].rows))

    def multiply(
        products: Tensor, inputs: Tensor, packing: Packing, bias: Tensor | None, *combining: Any
    ) -> None:
        *matrix, order = packing
        if order is not None:  # Each expert has its own, so each pair needs a row of its own.
            columns = order[ids.clamp(0, experts.count - 1)].long()
            rows = inputs.unflatten(0, (len(x), 1 if inputs is x else ids.shape[1]))
            inputs = rows.expand(*ids.shape, -1).gather(2, columns).flatten(0, 1)
        common = pairs, owners, *tile, tickets, function, experts.gated, bias, *clamp
        _C.expert_matmul(products, inputs, *matrix, *common, *combining)

    multiply(hidden, x, experts.up, experts.up_bias, None, None, None, None)
    products = new_rows(hidden, experts.width)
    multiply(products, hidden, experts.down, experts.down_bias, out, weights, shared, shared_gate)
    return out


class _Stack:
    """The memory of a CPU's packed matrices, one after another, so that none need be copied."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.matrices: Tensor | None = None

    def zeros(self, expert: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.matrices is None:
            self.matrices = streamed_zeros((self._count, *shape), dtype)
        own = self.matrices[expert]
        # An expert that is unlike the first is refused once it is packed.
        return own if (own.shape, own.dtype) == (shape, dtype) else torch.zeros(shape, dtype=dtype)


def _stack(count: int, read: Callable[[int], Weight], halves: int) -> tuple[list[int], Packing]:
    """The shape of one half of a matrix, and all the matrices packed."""
    orders, stack = [], _Stack(count)
    stacks: list[Any]
    for expert in range(count):
        weight = read(expert)
        if len(weight.shape) != 2 or 0 in weight.shape or len(weight) % halves:
            raise ValueError(f"an expert's matrix cannot have shape {list(weight.shape)}")
        on_gpu = is_gpu(weight.device)
        if on_gpu:
            *packing, order = _pack_for_gpu(weight, halves)
        else:
            *packing, order = to_panels(weight, halves, partial(stack.zeros, expert))
        form = weight.shape, [(p.shape, p.dtype) if isinstance(p, Tensor) else p for p in packing]
        if expert == 0:
            first_form = form
            stacks = _new_stacks(count, packing) if on_gpu else [stack.matrices, *packing[1:]]
        if form != first_form:
            raise ValueError(f"experts 0 and {expert} differ in shape, dtype or quantisation")
        for target, part in zip(stacks, packing, strict=True):
            if on_gpu and isinstance(part, Tensor):
                target[expert] = part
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


def _pack_bias(bias: Tensor, halves: int) -> Tensor:
    """Each expert's bias, in the order of its packed rows."""
    if is_gpu(bias.device):
        return bias[:, row_order(bias.shape[1], halves == 2, bias.device)].contiguous()
    return pack_floats(bias.T, halves, streamed_zeros).transpose(0, 1).flatten(1).contiguous()


def _new_stacks(count: int, packing: list[Any]) -> list[Any]:
    return [p.new_empty(count, *p.shape) if isinstance(p, Tensor) else p for p in packing]


def _pack_for_gpu(weight: Weight, halves: int) -> Packing:
    if isinstance(weight, Tensor):
        return plain_slabs(weight, halves), None, None, _C.Codes.uint8, 0, None
    packed = weight.to_fragments(halves == 2, allow_sparse=False)
    return *packed.arguments, packed.order
