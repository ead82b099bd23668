"""What trials are made from."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import reference
from octavo.ops.checks.compare import Trial

FP8 = torch.float8_e4m3fn
EIGHT_BITS = 0.08  # What rounding a layer's inputs may cost.
TF32 = 4e-3  # What a BLAS library may make of float32, if the program lets it.
WIDTH = 256


class Inputs:
    """A source of random tensors on a device, which are the same in every run."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.on_gpu = ops.is_gpu(device)
        self._random = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        """Normal float32 values, on the CPU."""
        return torch.randn(shape, generator=self._random)

    def floats(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape).to(self.device, dtype or self.dtype)

    def rows(self, tokens: int, width: int = WIDTH) -> Tensor:
        """The inputs of a matrix product."""
        return self.floats(tokens, width, dtype=self.dtype if self.on_gpu else torch.float32)

    def parameters(self, *shape: int) -> Tensor:
        return self.floats(*shape, dtype=torch.float32)

    def logits(self) -> Tensor:
        return self.floats(2, 1000, dtype=torch.float32)

    def tensor(self, values: Any, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def cache(
        self,
        dtype: torch.dtype | None = None,
        pages: int = 6,
        page_size: int = 16,
        head_size: int = 64,
    ) -> ops.KVCache:
        cache = ops.KVCache.allocate(
            pages, 2, page_size, head_size, dtype or self.dtype, self.device
        )
        for tensor in cache.keys, cache.values:
            tensor.copy_(self.normal(*tensor.shape))
        if cache.keys.itemsize > 1:
            return cache
        return replace(cache, scales=self.floats(2, 2).float().sigmoid() + 0.5)

    def weight(self, kind: str, rows: int, width: int = WIDTH) -> ops.Weight:
        """A CPU weight.

        `kind` is dense, int8, fp8, fp8-block, wfp8, w4 or w8 with -sparse, or a type of block.
        """
        if kind in ops.BLOCK_TYPES:
            return ops.BlockWeight.random(kind, rows, width, 1 / 16, self._random)
        normal = self.normal(rows, width)
        scales = (self.normal(rows, width // 128).sigmoid() / 64).half()
        if kind == "dense":
            return (normal / 16).to(self.dtype)
        if kind == "int8":
            return ops.Int8Weight((normal * 20).to(torch.int8), scales[:, :1].float(), width)
        if kind in ("fp8", "wfp8"):
            inputs = ops.InputScaling() if kind == "fp8" else None
            return ops.Fp8Weight((normal * 8).to(FP8), scales[:, :1].float(), width, inputs)
        if kind == "fp8-block":
            squares = scales[::128].float().repeat_interleave(128, 0)[:rows]
            return ops.Fp8Weight((normal * 8).to(FP8), squares, 128)
        bits, sparse = int(kind[1]), kind.endswith("sparse")
        codes = (normal.sigmoid() * (2**bits - 1)).byte()
        if sparse:
            codes[:, ::2] = 2 ** (bits - 1)
        return ops.GroupedWeight(codes, scales.float(), 128, bits, sparse=sparse)

    def rounding(self, kind: str) -> float:
        """The error that rounding may cause in a product with such a weight."""
        if kind == "dense":
            return 0
        widens = kind.startswith("w") or kind in ops.BLOCK_TYPES
        return TF32 if self.on_gpu and widens else EIGHT_BITS


Prepare = Callable[[Inputs], Trial]


def named(name: str, *args: Any, **kwargs: Any) -> Trial:
    return Trial(getattr(ops, name), getattr(reference, name), args, kwargs)
