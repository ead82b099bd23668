"""Random canonical weights of every kind, scaled so that products are near 1."""

from dataclasses import replace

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
    return ops.BlockWeight.random(type, n, k, 1.0).values


def blocks(type, n, k):
    """A block weight with a factor for each row. If `k` is not whole blocks, the last is cut."""
    weight = ops.BlockWeight.random(type, n, k, k**-0.5)
    return replace(weight, scales=weight.scales * (torch.rand(n) + 0.5))
