"""Which products CUTLASS's sm_90a collectives take, and how far they split K."""

import torch
from torch import Tensor

from octavo.ops.quant.inputs import SCALE_BLOCK
from octavo.ops.runtime import fallbacks, invariance
from octavo.ops.runtime.devices import gpu_processors
from octavo.ops.runtime.native import _C
from octavo.ops.runtime.registry import constant

MOST_SPLIT_TOKENS = 128
_TILE_TOKENS, _TILE_ROWS = _C.SPLIT_TILE
_LEAST_PART_BLOCKS, _MOST_PARTS = 4, 16  # A shorter part would be mostly prologue and epilogue.


def has_hopper_kernel(kernel: str, device: torch.device) -> bool:
    """Whether `device` can use one of the functions of `_C` that need Hopper."""
    return _runs_sm90a(device) and not fallbacks.is_withdrawn(kernel)


def split_kind(weight: Tensor, block_scales: bool) -> str:
    """The key of an 8-bit `[N, K]` weight among timed choices."""
    codes = "int8" if weight.dtype == torch.int8 else "fp8-block" if block_scales else "fp8"
    return f"{len(weight)}x{weight.shape[1]}-{codes}"


def split_options(tokens: int, weight: Tensor, block_scales: bool) -> list[int]:
    """The numbers of parts of K that are worth timing, with the rule's first.

    0 stands for `scaled_matmul`, which takes one launch and does not swap the operands.
    """
    rows, (blocks, rest) = len(weight), divmod(weight.shape[1], SCALE_BLOCK)
    few = 0 < tokens <= MOST_SPLIT_TOKENS and not invariance.required()
    if rest or not (few and has_hopper_kernel("split_matmul", weight.device)):
        return [0]
    tiles = max(-(-rows // _TILE_ROWS) * -(-tokens // _TILE_TOKENS), 1)
    processors = gpu_processors(weight.device)
    most = min(blocks // _LEAST_PART_BLOCKS, 2 * processors // tiles, _MOST_PARTS)
    parts = [1] + [count for count in range(2, most + 1) if blocks % count == 0]
    rule = max([1] + [count for count in parts if count * tiles <= processors])
    if rule == 1 and not block_scales:  # Only those lack a narrow tile in `scaled_matmul`.
        rule = 0
    return [rule] + [count for count in (0, *parts) if count != rule]


def cutlass_matmul(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in 16 bits, with K in order whatever the batch. 8 must divide N and K."""
    out = x.new_empty(len(x), len(weight))
    _C.cutlass_matmul(out, x, weight, group_workspace(x))
    return out


def group_workspace(like: Tensor) -> Tensor:
    size = 2 * _C.GROUP_TABLE_BYTES + _C.DESCRIPTOR_BYTES * gpu_processors(like.device)
    return like.new_empty(size, dtype=torch.uint8)


@constant
def _runs_sm90a(device: torch.device) -> bool:
    """A build has all the sm_90a kernels or none, and only they have block scales."""
    return _C.has_scaled_matmul(device.index or 0, False, True)
