"""Random canonical weights of every kind, scaled so that products are near 1."""

from dataclasses import replace

import gguf
import numpy as np
import torch

from octavo import ops
from octavo.ops.quant.rotated import RotatedWeight


def _scales(n, k, group_size, spread):
    return ((torch.rand(n, -(-k // group_size)) + 0.5) / spread / k**0.5).half().float()


def int8(n, k, inputs=ops.InputScaling()):  # noqa: B008
    values = torch.randint(-128, 128, (n, k), dtype=torch.int8)
    return ops.Int8Weight(values, _scales(n, k, k, 74), k, inputs)


def rotated(n, k):
    stored = int8(n, -(-k // 32) * 32)
    return RotatedWeight(stored.values, stored.scales / 4, stored.group_size, k)


def fp8(n, k, group_size=None):
    values = (torch.randn(n, k) * 4).to(torch.float8_e4m3fn)
    return ops.Fp8Weight(values, _scales(n, k, group_size or k, 4), group_size or k)


def grouped(n, k, bits=4, group_size=32, *, zeros=False, act_order=False):
    values = torch.randint(2**bits, (n, k), dtype=torch.uint8)
    scales = _scales(n, k, group_size, 2**bits / 3)
    return ops.GroupedWeight(
        values,
        scales * torch.randn_like(scales).sign(),
        group_size,
        bits,
        torch.randint(2**bits, scales.shape, dtype=torch.uint8) if zeros else None,
        torch.randperm(k) // group_size if act_order else None,
    )


def pruned(weight):
    """Grouped values, with two of every four neighbours at their zero point."""
    dropped = torch.rand(weight.values.numel() // 4, 4).argsort().view(weight.shape) < 2
    zeros = weight.zero_points()[:, weight.column_groups()]
    return replace(weight, values=torch.where(dropped, zeros, weight.values), sparse=True)


KINDS = {
    "int8": int8,
    "fp8": fp8,
    "fp8-blocks": lambda n, k: fp8(n, k, 128),
    "w4-g32": grouped,
    "w4-g16-zeros": lambda n, k: grouped(n, k, 4, 16, zeros=True),
    "w4-g128-act-order": lambda n, k: grouped(n, k, 4, 128, zeros=True, act_order=True),
    "w4-channel": lambda n, k: grouped(n, k, 4, k),
    "w8-g64-zeros": lambda n, k: grouped(n, k, 8, 64, zeros=True),
}
CPU_KINDS = KINDS | {"rotated": rotated}


def block_bytes(type, n, k):
    """Random blocks of a GGUF type, of which none has a huge, tiny or broken scale."""
    kind, (weights, size) = gguf.GGMLQuantizationType[type], ops.BLOCK_TYPES[type]
    pool = torch.randint(256, (4096, size), dtype=torch.uint8)
    with np.errstate(all="ignore"):
        peaks = torch.from_numpy(gguf.quants.dequantize(pool.numpy(), kind)).abs().amax(1)
    pool = pool[(peaks > 0.5) & (peaks < (4 if type != "NVFP4" else 64))]
    return pool[torch.randint(len(pool), (n, k // weights))].flatten(1)


def blocks(type, n, k):
    """A block weight. If `k` is not whole blocks, the last is cut."""
    size = ops.BLOCK_TYPES[type][0]
    data = block_bytes(type, n, -(-k // size) * size)
    scales = (torch.rand(n) + 0.5) / k**0.5 / (1 if type != "NVFP4" else 8)
    return ops.BlockWeight.from_gguf(data, type, scales).columns(0, k)
