"""The canonical weight that keeps its rows as GGUF stores them: in blocks of codes and scales.

The 4-bit floats of safetensors checkpoints, MXFP4 and NVFP4, become GGUF's types of those names.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from octavo.ops.packing import fragments, panels
from octavo.ops.quant.weights import QuantizedWeight
from octavo.ops.runtime.native import _C

BLOCK_TYPES: dict[str, tuple[int, int]] = {name: v[:2] for name, v in _C.BLOCK_TYPES.items()}
"""For each type, by GGUF's name: how many weights a block has, and how many bytes."""


@dataclass(frozen=True, eq=False)
class BlockWeight(QuantizedWeight, kind="blocks"):
    """A weight whose `values` are the bytes of each row's blocks. The `from_` methods make one."""

    type: str
    """A key of `BLOCK_TYPES`."""
    scales: Tensor
    """`[N]` float32: a factor for each row, so that parts with different ones can be joined."""
    taken: Tensor | None = None
    """The int64 stored column that each of the weight's columns is. None means all, in order."""

    serves_as_table = serves_as_gpu_table = True
    _BY_ROW = ("values", "scales")

    @staticmethod
    def from_gguf(data: Tensor, type: str, scale: Tensor | float = 1.0) -> "BlockWeight":
        """A weight from a GGUF tensor's uint8 `[N, bytes of a row]`, which is not copied.

        `scale` is one factor for the matrix, or one for each row.
        """
        if type not in BLOCK_TYPES:
            raise ValueError(f"{type} is not one of the block types: {', '.join(BLOCK_TYPES)}")
        size = BLOCK_TYPES[type][1]
        if data.dtype != torch.uint8 or data.ndim != 2 or data.shape[1] % size:
            raise ValueError(
                f"{type} data must be uint8 [rows, a multiple of {size}], not {_described(data)}"
            )
        scales = torch.as_tensor(scale, dtype=torch.float32, device=data.device).flatten()
        if len(scales) not in (1, len(data)):
            raise ValueError(f"{len(data)} rows cannot have {len(scales)} scales")
        return BlockWeight(data, type, scales.expand(len(data)))

    @staticmethod
    def from_mxfp4(codes: Tensor, exponents: Tensor) -> "BlockWeight":
        """A weight of `code * 2 ** (exponent - 127)`, with an exponent for each 32 columns.

        `codes` are uint8 `[N, K / 2]`: two E2M1 numbers to a byte, the even column in the low half.
        `exponents` are `[N, K / 32]`, uint8 or float8_e8m0fnu.
        """
        runs = _split_nibbles(codes, exponents, 32, (torch.uint8, torch.float8_e8m0fnu))
        blocks = runs.new_empty(*exponents.shape, 17)
        blocks[..., 0], blocks[..., 1:] = exponents.view(torch.uint8), runs
        return BlockWeight.from_gguf(blocks.flatten(1), "MXFP4")

    @staticmethod
    def from_nvfp4(codes: Tensor, scales: Tensor, global_scale: Tensor | float) -> "BlockWeight":
        """A weight of `code * scale * global_scale`, with a scale for each 16 columns.

        `codes` are as for `from_mxfp4`, and `scales` are float8_e4m3fn `[N, K / 16]`.
        `global_scale` is one factor for the matrix, or one for each row.
        """
        runs = _split_nibbles(codes, scales, 16, (torch.float8_e4m3fn,))
        bits, missing = scales.view(torch.uint8), -scales.shape[1] % 4
        if (bits >= 0x7F).any():
            raise ValueError("an NVFP4 scale is negative or not a number")
        bits = pad(bits, (0, missing)).unflatten(1, (-1, 4))
        runs = pad(runs.flatten(1), (0, 8 * missing)).unflatten(1, (-1, 32))
        whole = BlockWeight.from_gguf(torch.cat([bits, runs], 2).flatten(1), "NVFP4", global_scale)
        return whole.columns(0, 2 * codes.shape[1]) if missing else whole

    @staticmethod
    def random(
        type: str,
        rows: int,
        columns: int,
        deviation: float,
        generator: torch.Generator | None = None,
    ) -> "BlockWeight":
        """A weight of random codes and scales, for dummy models and for trials of kernels."""
        pool, spread = _sound_blocks(type)
        shape = rows, -(-columns // BLOCK_TYPES[type][0])
        blocks = torch.randint(len(pool), shape, device="cpu", generator=generator)
        whole = BlockWeight.from_gguf(pool[blocks].flatten(1), type, deviation / spread)
        return whole.columns(0, columns)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self), self.depth if self.taken is None else len(self.taken)])

    @property
    def depth(self) -> int:
        """How many columns are stored."""
        weights, size = BLOCK_TYPES[self.type]
        return self.values.shape[1] // size * weights

    @property
    def grid(self) -> Tensor | None:
        """The int8 vectors that the type's codes number, end to end, if it has any."""
        return _grid(self.type, self.device) if self.type[:3] in ("IQ1", "IQ2", "IQ3") else None

    def order(self) -> Tensor | None:
        """The int32 column that each stored one is, or -1 for none, unless each is its own."""
        natural = torch.arange(self.shape[1], device=self.device)
        if self.taken is None or torch.equal(self.taken, natural):
            return None
        return natural.new_full((self.depth,), -1).index_copy_(0, self.taken, natural).int()

    def dequantize(self) -> Tensor:
        import gguf

        data = self.values.cpu().contiguous().numpy()
        stored = gguf.quants.dequantize(data, gguf.GGMLQuantizationType[self.type])
        matrix = torch.from_numpy(stored).to(self.device) * self.scales[:, None]
        return matrix if self.taken is None else matrix[:, self.taken]

    def columns(self, start: int, stop: int) -> "BlockWeight":
        """Any columns: a block that is cut is kept whole, and its other inputs are zero."""
        return self.take_columns(torch.arange(start, stop, device=self.device))

    def take_columns(self, columns: Tensor) -> "BlockWeight":
        """These int64 columns, in this order. None may come twice."""
        weights, size = BLOCK_TYPES[self.type]
        columns = columns if self.taken is None else self.taken[columns]
        blocks, places = (columns // weights).unique(return_inverse=True)
        first, last = int(blocks[0]), int(blocks[-1])
        values = self.values[:, first * size : (last + 1) * size]
        if len(blocks) <= last - first:
            values = values.unflatten(1, (-1, size))[:, blocks - first].flatten(1)
        taken = places * weights + columns % weights
        in_order = torch.equal(taken, torch.arange(len(blocks) * weights, device=self.device))
        return replace(self, values=values, taken=None if in_order else taken)

    def after_loading(self, shape: tuple[int, int], first_column: int) -> "BlockWeight":
        BlockWeight.from_gguf(self.values, self.type)
        self._require(self.shape == shape and self.scales.shape == shape[:1], shape)
        self._require(self.scales.dtype == torch.float32, shape)
        if (taken := self.taken) is not None:
            self._require(taken.dtype == torch.int64 and taken.unique().shape == taken.shape, shape)
            self._require(bool(taken.min() >= 0 and taken.max() < self.depth), shape)
        return self

    def to_panels(self, halves: int, zeros: panels.Zeros) -> panels.Panels:
        return panels.pack_blocks(self, halves, zeros)

    def to_fragments(self, gated: bool, *, allow_sparse: bool = True) -> fragments.FragmentWeight:
        return fragments.pack_blocks(self, gated)


@cache
def _grid(type: str, device: torch.device) -> Tensor:
    import gguf

    reader = getattr(gguf.quants, type)
    reader.init_grid()
    return torch.from_numpy(reader.grid).flatten().to(device, torch.int8)


@cache
def _sound_blocks(type: str) -> tuple[Tensor, float]:
    """Random blocks whose weights are all of about one size, and the deviation of those."""
    generator = torch.Generator().manual_seed(0)
    shape = 4096, BLOCK_TYPES[type][1]
    pool = torch.randint(256, shape, dtype=torch.uint8, device="cpu", generator=generator)
    with np.errstate(all="ignore"):
        weights = BlockWeight.from_gguf(pool, type).dequantize()
    peaks = weights.abs().amax(1)
    sound = (peaks > 8) & (peaks < 64)
    return pool[sound], weights[sound].std().item()


def _split_nibbles(
    codes: Tensor, scales: Tensor, run: int, dtypes: Sequence[torch.dtype]
) -> Tensor:
    """`[N, K / run, run / 2]`, with the first half of each run in the low halves of its bytes."""
    expected = (len(scales), scales.shape[-1] * run // 2)
    if codes.dtype != torch.uint8 or codes.shape != expected or scales.dtype not in dtypes:
        raise ValueError(
            f"codes must be uint8 [N, K / 2] and their scales {dtypes[0]} [N, K / {run}], "
            f"not {_described(codes)} and {_described(scales)}"
        )
    spread = codes.contiguous().short().view(torch.int64)  # Eight columns to a word.
    spread.bitwise_or_(spread << 4).bitwise_and_(0x0F0F0F0F0F0F0F0F)
    spread, words = spread.view(-1, run // 8), run // 16
    joined = spread.new_empty(len(spread), words)
    for word in range(words):  # One by one, since torch is slow along a short last axis.
        torch.add(spread[:, word], spread[:, words + word], alpha=16, out=joined[:, word])
    return joined.view(torch.uint8).view(*scales.shape, run // 2)


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
