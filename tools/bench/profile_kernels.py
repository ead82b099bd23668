#!/usr/bin/env python
"""Where SmolLM2's time goes in a decode step and in a prefill, beside each part's floor.

It needs Linux's perf, and the symbols of the build that `make test` leaves in build/dev.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from workloads import on_octavo, seconds

from octavo import LLM

PARTS = {
    "attention": r"Task<|Attention",
    "linear": r"multiply|Linear|finish|round_block|memmove",
    "waiting": r"barrier|libgomp|sched_yield|schedule|syscall",
    "other kernels": r"octavo::",
    "Python and the system": r"",
}
LAYERS, LAYER_WEIGHTS, HEAD_WEIGHTS, WIDTH, KV_BYTES = 30, 3_538_944, 28_311_552, 576, 768
BITS = {None: (16, 16), "int8": (8.2, 8.2), "int4": (5, 8.2)}  # Of the layers, and of the head.


def milliseconds_by_part(run: Callable[[], float], repeats: int = 5) -> Counter[str]:
    """The time in each of `PARTS`, sampled with perf. `run` returns the seconds that it took."""
    with tempfile.NamedTemporaryFile() as data:
        record = ["perf", "record", "-q", "-o", data.name, "-p", str(os.getpid())]
        with subprocess.Popen(record) as perf:
            time.sleep(1)
            elapsed = sum(run() for _ in range(repeats)) / repeats
            perf.terminate()
        report = ["perf", "report", "-i", data.name, "--stdio", "-n", "--sort", "dso,symbol"]
        lines = subprocess.run(report, capture_output=True, text=True, check=True).stdout
    samples: Counter[str] = Counter()
    for count, name in re.findall(r"^ +[\d.]+% +(\d+) (.*)", lines, re.M):
        samples[next(part for part in PARTS if re.search(PARTS[part], name))] += int(count)
    return Counter({part: 1e3 * elapsed * n / samples.total() for part, n in samples.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantization", choices=["int8", "int4"])
    parser.add_argument("--bandwidth", type=float, required=True, help="GB/s")
    parser.add_argument("--flops", type=float, required=True, help="GFLOP/s in float32")
    parser.add_argument("--integer-gain", type=float, default=4, help="over that: 4 with VNNI")
    a = parser.parse_args()
    (symbols,) = Path(__file__).parents[2].glob("build/dev/_C*.so")
    subprocess.run(["perf", "buildid-cache", "--add", symbols], check=True)
    generate = on_octavo(LLM(quantization=a.quantization))
    seconds(generate, [(128, 4)])

    bits, head_bits = BITS[a.quantization]
    weights, rate = LAYERS * LAYER_WEIGHTS, a.flops * (a.integer_gain if a.quantization else 1)
    decode = milliseconds_by_part(lambda: seconds(generate, [(1, 384)]) / 384, 2)
    decode_floors = {
        "linear": (weights * bits + HEAD_WEIGHTS * head_bits) / 8 / a.bandwidth,
        "attention": LAYERS * KV_BYTES * 192 / a.bandwidth,
    }
    prefill = milliseconds_by_part(lambda: seconds(generate, [(1024, 1)]))
    prefill_floors = {
        "linear": 1024 * 2 * weights / rate,
        "attention": LAYERS * 2 * WIDTH * 1024**2 / a.flops,
    }
    print(f"{'ms':22} {'decode':>8} {'floor':>8} {'prefill':>8} {'floor':>8}")
    for part in PARTS:
        floors = [each.get(part, 0) / 1e6 for each in (decode_floors, prefill_floors)]
        print(
            f"{part:22} {decode[part]:8.2f} {floors[0]:8.2f} {prefill[part]:8.0f} {floors[1]:8.0f}"
        )


if __name__ == "__main__":
    main()
