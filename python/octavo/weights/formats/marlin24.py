"""Marlin's 2:4 layout, which GPTQ and compressed-tensors store under different names.

Its writers permute the kept values and their positions into the order of one kernel's registers.
Each permutation only reorders the digits of an index, so a view and a permute undo it.
"""

import torch

from octavo import ops
from octavo.weights.formats.base import Module, grouped, unpack
from octavo.weights.rounding import Scheme


def read(module: Module, scheme: Scheme, codes: str, meta: str, scales: str) -> ops.GroupedWeight:
    rows, columns, bits = module.rows, module.columns, scheme.bits
    if rows % 64 or columns % 32:
        raise module.error(codes, f"cannot hold a [{rows}, {columns}] matrix in tiles of 64 by 32")
    slabs, tiles = columns // 32, rows // 64

    fields = unpack(module.words(codes, slabs, rows * bits // 2), bits, 16 * rows)
    fields = fields.unflatten(1, (-1, 2, 16 // bits)).mT  # A word holds evens, then odds.
    # Kept value 16 slab + 8 a + 2 b + c of output 64 tile + 8 x + 4 y + z is at
    # [slab, tile, x, b, z, y, a, c].
    kept = fields.reshape(slabs, tiles, 8, 4, 4, 2, 2, 2).permute(1, 2, 5, 4, 0, 6, 3, 7)

    # The word for inputs 32 slab + 16 w onwards of output 64 tile + 8 x + 4 y + 2 a + b is at
    # [slab, tile, a, x, b, w, y].
    words = module.read(meta, [torch.int16], slabs, 2 * rows).view(slabs, tiles, 2, 8, 2, 2, 2)
    words = words.permute(1, 3, 6, 2, 4, 0, 5).reshape(rows, -1, 1)
    positions = (words >> torch.arange(0, 16, 2, dtype=torch.int16) & 3).view(rows, -1, 2)
    if (positions[..., 0] == positions[..., 1]).any():
        raise module.error(meta, "puts two values in one place")

    values = torch.full((rows, columns // 4, 4), 2 ** (bits - 1), dtype=torch.uint8)
    values.scatter_(2, positions.long(), kept.reshape(rows, -1, 2))

    groups = -(-columns // scheme.group_size_in(columns))
    by_group = module.scales(scales, groups, rows)
    # compressed-tensors compares the group with the columns that are kept, and GPTQ with all.
    if groups > (2 if scales == "scale_packed" else 1):
        by_group = by_group.view(groups, -1, 4, 2).mT.reshape(groups, rows)
    return grouped(values.flatten(1), by_group.T, None, scheme)
