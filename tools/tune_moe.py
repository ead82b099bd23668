"""Time every tile of the fused MoE kernel on this GPU, and save the fastest for each batch size.

Octavo reads the file that OCTAVO_MOE_TILES names. One file may hold several GPUs and models.
The default sizes are those of Mixtral-8x7B.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path

import torch
from gpu.bench import Bench

from octavo import ops
from octavo.ops.moe.grouped import takes_plain
from octavo.ops.moe.tiles import CUTLASS, TILES, device_name, read_tuning

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For the emulator.
BENCH = Bench("--rehearse" in sys.argv)
random, size = BENCH.random, BENCH.size


def matrix(rows, columns, weights):
    """A random weight of this kind. Only the width of its codes affects the tile."""
    dense, scales = random(rows, columns) / columns**0.5, random(rows, 1, dtype=torch.float32)
    if weights == "16-bit":
        return dense
    if weights == "fp8":
        return ops.Fp8Weight(dense.to(torch.float8_e4m3fn), scales, columns, inputs=None)
    bits = int(weights.removeprefix("int"))
    codes = torch.randint(2**bits, dense.shape, dtype=torch.uint8, device=BENCH.device)
    return ops.GroupedWeight(codes, scales / 2**bits / columns**0.5, columns, bits)


def tune(a):
    tuning = read_tuning(a.output) if a.output.exists() else {}
    gate_up, down = matrix(2 * a.inner, a.width, a.weights), matrix(a.width, a.inner, a.weights)
    packed = ops.pack_experts(a.experts, lambda _: gate_up, lambda _: down)
    best = tuning.setdefault(device_name(BENCH.device), {}).setdefault(packed.kind, {})
    names = {tile: f"{tile.tokens}x{tile.rows}" for tile in TILES}
    names |= {CUTLASS: CUTLASS} if takes_plain(packed) else {}
    print("tokens" + "".join(f"{name:>10}" for name in names.values()) + "  microseconds")
    for tokens in a.tokens:
        x, routing = random(tokens, a.width), ops.topk_softmax(random(tokens, a.experts), a.top_k)
        times = {
            t: BENCH.seconds(partial(ops.fused_moe, x, packed, *routing, tile=t)) for t in names
        }
        best[tokens * a.top_k] = min(times, key=times.get)
        print(f"{tokens:6}" + "".join(f"{1e6 * each:10.0f}" for each in times.values()), flush=True)
    a.output.write_text(json.dumps(tuning) + "\n")
    print(f"export OCTAVO_MOE_TILES={a.output.resolve()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("output", type=Path)
    add("--experts", type=int, default=8)
    add("--top-k", type=int, default=2)
    add("--width", type=int, default=size(4096, 64), help="the model's hidden size")
    add("--inner", type=int, default=size(14336, 32), help="an expert's intermediate size")
    add("--weights", choices=["16-bit", "fp8", "int8", "int4"], default="16-bit")
    add("--tokens", type=int, nargs="+", default=[2**n for n in range(size(14, 1))])
    add("--rehearse", action="store_true", help="on the emulator, where times mean nothing")
    arguments = parser.parse_args()
    with BENCH.selected():
        tune(arguments)


if __name__ == "__main__":
    main()
