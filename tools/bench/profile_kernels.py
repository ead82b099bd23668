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

from targets import BITS, measure_ceilings
from workloads import on_octavo, seconds

from octavo import LLM

PARTS = {
    "attention": r"Task<|Attention",
    "linear": r"multiply|Linear|finish|prepare|memmove",
    "waiting": r"barrier|wait_for_release|libgomp|vdso|futex|schedule|syscall",
    "other kernels": r"octavo::",
    "Python and the system": r"",
}
LAYERS, LAYER_WEIGHTS, HEAD_WEIGHTS, WIDTH, KV_BYTES = 30, 3_538_944, 28_311_552, 576, 768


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
    a = parser.parse_args()
    peak = measure_ceilings()
    (symbols,) = Path(__file__).parents[2].glob("build/dev/_C*.so")
    subprocess.run(["perf", "buildid-cache", "--add", symbols], check=True)
    generate = on_octavo(LLM(quantization=a.quantization))
    seconds(generate, [(128, 4)])

    bits, head_bits = BITS[a.quantization]
    weights, floats = LAYERS * LAYER_WEIGHTS, peak.get("bfloat16", peak["float32"])
    rate = peak["int8"] if a.quantization else floats
    decode = milliseconds_by_part(lambda: seconds(generate, [(1, 384)]) / 384, 2)
    decode_floors = {
        "linear": (weights * bits + HEAD_WEIGHTS * head_bits) / 8 / peak["read"],
        "attention": LAYERS * KV_BYTES * 192 / peak["read"],
    }
    prefill = milliseconds_by_part(lambda: seconds(generate, [(1024, 1)]))
    prefill_floors = {
        "linear": 1024 * 2 * weights / rate,
        "attention": LAYERS * 2 * WIDTH * 1024**2 / floats,
    }
    print(f"{'ms':22} {'decode':>8} {'floor':>8} {'prefill':>8} {'floor':>8}")
    for part in PARTS:
        floors = [each.get(part, 0) * 1e3 for each in (decode_floors, prefill_floors)]
        print(
            f"{part:22} {decode[part]:8.2f} {floors[0]:8.2f} {prefill[part]:8.0f} {floors[1]:8.0f}"
        )


if __name__ == "__main__":
    main()
