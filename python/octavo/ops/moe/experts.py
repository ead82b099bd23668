"""A mixture of experts: all the experts' MLPs at once, on weights packed for the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.ops.moe import grouped
from octavo.ops.moe.routing import MAX_EXPERTS, moe_align_block_size
from octavo.ops.moe.stack import Packing, Stack
from octavo.ops.moe.summing import sum_experts
from octavo.ops.moe.tiles import CUTLASS, TILES, Tile, Tiling, choose_tile
from octavo.ops.packing.fragments import plain_slabs, row_order, with_blank
from octavo.ops.packing.panels import pack_floats, rounding
from octavo.ops.quant.weights import Weight, runs_of
from octavo.ops.rowwise import Activation, activated, native_activation, new_rows
from octavo.ops.runtime.devices import is_gpu
from octavo.ops.runtime.memory import streamed_zeros
from octavo.ops.runtime.native import _C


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
    gate: Packing | None = None
    """The gates, if they are not quantised as the up projections are. `up` then lacks them."""

    @property
    def codes(self) -> str:
        """How a GPU holds the weights: `plain`, `fp8` for FP8 inputs, or a name of `_C.Codes`."""
        return _codes(self.up)

    @property
    def all_codes(self) -> list[str]:
        """`codes` is that of `up`. These are of every matrix."""
        return sorted({_codes(each) for each in (self.gate, self.up, self.down) if each})

    @property
    def kind(self) -> str:
        """The key for tuned tiles: all that the best one depends on, but the number of pairs."""
        return f"{self.count}x{self.width}x{self.inner}-{self.codes}" + (
            "" if self.gated else "-ungated"
        )

    def rounding_inputs(self) -> "PackedExperts":
        """The same experts, with the freedom of `PackedLinear.rounding_inputs`."""

        def freed(matrix: Tensor, encoding: Any, order: Tensor | None) -> Packing:
            return matrix, rounding(matrix, encoding), order

        if is_gpu(self.up[0].device):
            return self
        gate = self.gate and freed(*self.gate)
        return replace(self, up=freed(*self.up), down=freed(*self.down), gate=gate)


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
    gate_up, down = _Peeking(gate_up), _Peeking(down)
    fp8 = grouped.takes_fp8(gate_up.first()) and grouped.takes_fp8(down.first())
    *gates, ups = _stack_up(count, gate_up, gated, fp8)
    downs = Stack(count, 1, fp8)
    for expert in range(count):
        downs.add(down(expert))
    (inner, width), shape, first = ups.shape, downs.shape, ups.packing()
    if shape != [width, inner]:
        raise ValueError(f"down must have shape {[width, inner]} to follow gate_up, not {shape}")
    gate = gates[0].packing() if gates else None
    packed = PackedExperts(count, width, inner, first, downs.packing(), gated, gate=gate)
    if biases is None:
        return packed
    if gate:
        raise ValueError("experts with biases must have their gate and up rows quantised alike")
    shapes, given = [[count, halves * inner], [count, width]], [list(b.shape) for b in biases]
    if given != shapes:
        raise ValueError(f"biases must have the shapes {shapes}, not {given}")
    up_bias, down_bias = (bias.to(first[0].device, torch.float32) for bias in biases)
    up_bias = _pack_bias(up_bias, 1 if fp8 else halves)
    return replace(packed, up_bias=up_bias, down_bias=_pack_bias(down_bias, 1))


def fused_moe(
    x: Tensor,
    experts: PackedExperts,
    weights: Tensor,
    ids: Tensor,
    activation: Activation | ClampedSwiGLU = "silu",
    *,
    shared: Tensor | None = None,
    shared_gate: Tensor | None = None,
    tile: Tiling | None = None,
    num_tokens: Tensor | None = None,
    total_experts: int | None = None,
) -> Tensor:
    """For each token, the sum over its `ids` of `weight * down(activation(gate(x)) * up(x))`.

    `x` is as for `linear`, and `weights` and `ids` are as `topk_softmax` gives them. `shared` is
    the output of an expert that every token has. It joins the sum with the weight
    `sigmoid(shared_gate)`, which is `[tokens, 1]`, or else with a weight of one. `tile` overrides
    the choice of a GPU kernel.

    `num_tokens` is one int32 in a GPU's memory. The rows from there on are padding: no expert is
    read for them, and their results are left uninitialised.

    `total_experts` tells a GPU that `experts` are only some of so many. An id that is not one of
    theirs then adds nothing.
    """
    if x.shape[1:] != (experts.width,):
        raise ValueError(f"x must have shape [*, {experts.width}], not {list(x.shape)}")
    if ids.shape != weights.shape or ids.shape[:-1] != x.shape[:1]:
        raise ValueError(f"weights and ids must both have shape [{len(x)}, top_k]")
    clamp = ClampedSwiGLU(0.0)
    if isinstance(activation, ClampedSwiGLU):
        if not activation.limit > 0:
            raise ValueError(f"limit must be positive, not {activation.limit}")
        if experts.gate:
            raise ValueError("clamped experts must have their gate and up rows quantised alike")
        clamp = activation
        activation = "silu"
    interleaved = experts.gated and not experts.gate
    function = native_activation(activation)
    if is_gpu(x.device):
        expected = ids.numel() * experts.count // (total_experts or experts.count)
        tile = _tiling(experts, expected, tile)
        if tile == CUTLASS:
            ending = (function, experts.gated, *clamp), (shared, shared_gate)
            return grouped.grouped_moe(x, experts, weights, ids, *ending, num_tokens)
    out = new_rows(x, experts.width)
    hidden = torch.empty(ids.numel(), experts.inner, dtype=x.dtype, device=x.device)
    if not is_gpu(x.device):
        if tile or total_experts or num_tokens is not None:
            raise ValueError("only a GPU takes a tile, total_experts or num_tokens")
        layers = *experts.up, *experts.down, function, interleaved
        epilogue = experts.up_bias, experts.down_bias, *clamp
        gate = experts.gate or (None, _C.Encoding.plain, None)
        _C.fused_moe(out, x, weights, ids, *layers, shared, shared_gate, hidden, *epilogue, *gate)
        return out

    assert isinstance(tile, Tile)
    pairs, owners, _ = moe_align_block_size(ids, tile.tokens, experts.count, num_tokens=num_tokens)
    tickets = ids.new_empty(len(x), -(-experts.width // TILES[0].rows))

    def multiply(
        products: Tensor, inputs: Tensor, packing: Packing, bias: Tensor | None, *combining: Any
    ) -> None:
        *matrix, order = packing
        if _codes(packing) == "plain":
            matrix[0] = plain_slabs(matrix[0])
        if order is not None:  # Each expert has its own, so each pair needs a row of its own.
            columns = order[ids.clamp(0, experts.count - 1)].long()
            rows = with_blank(inputs, matrix[3]).unflatten(
                0, (len(x), 1 if inputs is x else ids.shape[1])
            )
            inputs = rows.expand(*ids.shape, -1).gather(2, columns).flatten(0, 1)
        common = pairs, owners, *tile, tickets, function, interleaved, bias, *clamp
        _C.expert_matmul(products, inputs, *matrix, *common, *combining)

    if experts.gate:
        both, function = new_rows(hidden, 2 * experts.inner), native_activation("identity")
        for half, packing in zip(both.chunk(2, 1), (experts.gate, experts.up), strict=True):
            multiply(half, x, packing, None, None, None, None, None)
        hidden = activated(both, activation, True)
    else:
        multiply(hidden, x, experts.up, experts.up_bias, None, None, None, None)
    products = new_rows(hidden, experts.width)
    if total_experts:  # The kernel's own sum waits for all of a token's pairs.
        function, interleaved, clamp = native_activation("identity"), False, ClampedSwiGLU(0.0)
        multiply(products, hidden, experts.down, experts.down_bias, None, None, None, None)
        by_token = products.unflatten(0, ids.shape)
        return sum_experts(
            by_token, weights, ids, experts.count, shared=shared, shared_gate=shared_gate
        )
    multiply(products, hidden, experts.down, experts.down_bias, out, weights, shared, shared_gate)
    return out


def _tiling(experts: PackedExperts, pairs: int, asked: Tiling | None) -> Tiling:
    """The GPU kernel for so many pairs of a token and an expert."""
    if experts.codes == "fp8":
        if asked not in (None, CUTLASS):
            raise ValueError("experts with FP8 inputs have no choice of tile")
        return CUTLASS
    cutlass = grouped.takes_plain(experts)
    if asked == CUTLASS and not cutlass:
        raise ValueError("CUTLASS needs Hopper, and 16-bit or FP8 experts whose sizes 8 divides")
    return asked or choose_tile(experts.up[0].device, experts.kind, pairs, experts.count, cutlass)


class _Peeking:
    """A reader of matrices whose first can be seen ahead of its turn, and is read only once."""

    def __init__(self, read: Callable[[int], Weight]) -> None:
        self._read, self._ahead = read, list[Weight]()

    def first(self) -> Weight:
        self._ahead = [self(0)]
        return self._ahead[0]

    def __call__(self, expert: int) -> Weight:
        return self._ahead.pop() if self._ahead else self._read(expert)


def _stack_up(count: int, read: Callable[[int], Weight], gated: bool, fp8: bool) -> list[Stack]:
    """The experts' first matrices: one stack, or two if their gates and up rows differ."""
    stacks: list[Stack] = []
    for expert in range(count):
        runs = runs_of(read(expert))
        if len(runs) > 1 and not (gated and [len(run) for run in runs[1:]] == [len(runs[0])]):
            raise ValueError("of an expert's rows, only its gate's may be quantised in another way")
        stacks = stacks or [Stack(count, 2 if gated and len(runs) == 1 else 1, fp8) for _ in runs]
        if len(runs) != len(stacks):
            raise ValueError(f"experts 0 and {expert} differ in shape, dtype or quantisation")
        for stack, run in zip(stacks, runs, strict=True):
            stack.add(run)
    return stacks


def _pack_bias(bias: Tensor, halves: int) -> Tensor:
    """Each expert's bias, in the order of its packed rows."""
    if is_gpu(bias.device):
        return bias[:, row_order(bias.shape[1], halves == 2, bias.device)].contiguous()
    return pack_floats(bias.T, halves, streamed_zeros).transpose(0, 1).flatten(1).contiguous()


def _codes(packing: Packing) -> str:
    matrix, _, row_scales, codes, *_ = packing
    if matrix.dtype == grouped.FP8:
        return "fp8"
    return "plain" if row_scales is None else codes.name
