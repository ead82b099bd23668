"""Prints one group of the speed table: `python -m tools.gpu.speed GROUP`."""

import argparse
import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from tools.gpu import shapes
from tools.gpu.bench import Bench, wall_seconds
from tools.gpu.summary import ROW
from tools.gpu.workloads import WORKLOADS, Workload, fault


def row(what: str, *cells: float | str | None) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float | int) else cell or "" for cell in cells)
    print(f"{ROW}{what:36}{''.join(f'{text:>11}' for text in texts)}")


def kernel(name: str, prepare: Callable[[Bench], Workload | None], bench: Bench) -> bool:
    """Print a workload's row. True if torch's own kernel failed."""
    if (workload := prepare(bench)) is None:
        row(name, "no such kernel on this GPU".rjust(33))
        return False
    if found := fault(workload, bench):
        raise ValueError(found)
    ours, theirs = bench.seconds(workload.run), None
    try:
        theirs = workload.torch and bench.seconds(workload.torch)
    except RuntimeError:  # This torch lacks the kernel, and our figure is still worth having.
        traceback.print_exc()
    moving = workload.bytes / bench.copy_rate
    computing = workload.operations / bench.matmul_rate / workload.peak
    ceiling, goal = max(moving, computing), None
    if workload.goal:
        speed, of = workload.goal
        base = {"ceiling": ceiling, "torch": theirs, "TFLOP/s": workload.operations / 1e12}[of]
        goal = base and base / speed
    rate = workload.bytes / ours / 1e9, "GB/s"
    if computing > moving:
        rate = workload.operations / ours / 1e12, "TFLOP/s"
    times = (each and 1e6 * each / workload.copies for each in (ours, theirs, ceiling, goal))
    row(name, *times, *rate)
    return bool(workload.torch and not theirs)


@contextmanager
def loaded(config: dict[str, Any], bench: Bench, **options: Any) -> Iterator[Any]:
    """A model of this shape with random weights, on the first start on this device."""
    from octavo import LLM

    options |= {"device": bench.device.type, "load_format": "dummy", "skip_tokenizer_init": True}
    options |= bench.size({}, {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 16})
    with tempfile.TemporaryDirectory() as folder:
        os.environ["OCTAVO_CACHE_DIR"] = folder
        Path(folder, "config.json").write_text(json.dumps(config))
        with LLM(folder, max_model_len=bench.size(8192, 64), **options) as llm:
            yield llm


def generate(llm: Any, requests: int, length: int) -> None:
    from octavo import SamplingParams

    prompts = torch.randint(3, 300, (requests, length)).tolist()
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)


def tokens_per_second(llm: Any, requests: int, length: int) -> float:
    """The rate of a second run, with new prompts. The first run captures the graphs."""
    run = partial(generate, llm, requests, length)
    run()
    return requests * length / wall_seconds(run)


def llama(bench: Bench) -> None:
    from octavo.runner.kernel_check import KernelCheck

    checks, check = [], KernelCheck.__call__

    def timed_check(*arguments: Any) -> bool:
        start, again = time.perf_counter(), check(*arguments)
        checks.append(time.perf_counter() - start)
        return again

    def rates(llm: Any) -> list[float]:
        return [tokens_per_second(llm, requests, length) for requests in (1, bench.size(512, 3))]

    start = time.time()
    ceiling = bench.copy_rate / 15.01e9  # The weights that a step reads.
    born = psutil.Process().create_time() + time.time() - start
    timing, length = mock.patch.object(KernelCheck, "__call__", timed_check), bench.size(256, 4)
    with timing, loaded(shapes.llama(bench), bench) as llm:
        generate(llm, 1, 1)
        row("8B dense, first token (s)", time.time() - born, None, None, 15)
        row("  of which the kernel check", sum(checks), None, None, 2)
        one, offline = rates(llm)
    row("  one stream (tokens/s)", one, None, ceiling, 175)
    row("  512 x 256 in, 256 out (tokens/s)", offline, None, None, 15000)
    with loaded(shapes.llama(bench), bench, batch_invariant=True) as llm:
        for name, usual, rate in zip(("one", "offline"), (one, offline), rates(llm), strict=True):
            row(f"  batch_invariant, {name} (% lost)", 100 * (1 - rate / usual), None, None, 10)


def qwen_moe(bench: Bench) -> None:
    if not bench.rehearsal and torch.cuda.get_device_properties(0).total_memory < 70 << 30:
        return
    ceiling = bench.copy_rate / 6.08e9  # The weights that a step reads.
    with loaded(shapes.qwen_moe(bench), bench) as llm:
        speed = tokens_per_second(llm, 1, bench.size(256, 4))
        row("30B MoE, one stream (tokens/s)", speed, None, ceiling)


def measure(group: str, first: int, bench: Bench) -> tuple[int | None, bool]:
    """Print rows until an error. Returns the next row, if there is one, and whether one failed."""
    if group in WORKLOADS:
        parts = {name: partial(kernel, name, prepare) for name, prepare in WORKLOADS[group].items()}
    else:
        parts = {group: {"llama": llama, "qwen_moe": qwen_moe}[group]}
    row("microseconds, unless it says", "Octavo", "torch", "ceiling", "H100 goal", "rate")
    if group == "targets" and not first:
        row("copying memory", *[None] * 4, bench.copy_rate / 1e9, "GB/s")
        row("bfloat16 matrix product", *[None] * 4, bench.matmul_rate / 1e12, "TFLOP/s")
    for following, (name, part) in enumerate(list(parts.items())[first:], first + 1):
        rest = following if following < len(parts) else None
        try:
            torch.manual_seed(0)
            torch.cuda.empty_cache()
            if part(bench):
                return rest, False
        except Exception as error:
            traceback.print_exc()
            row(name, f"FAILED: {error}".partition("\n")[0])
            return rest, True
    return None, False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=[*WORKLOADS, "llama", "qwen_moe"])
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, at toy sizes")
    parser.add_argument("--first", type=int, default=0, help="the row to begin with")
    parser.add_argument("--failed", action="store_true", help="an earlier row failed")
    options = parser.parse_args()
    with Bench(options.rehearse).selected() as bench:
        rest, failed = measure(options.group, options.first, bench)
    if rest:  # An error may leave CUDA unusable, so a new process takes the other rows.
        sys.stdout.flush()
        flags = [f"--first={rest}", *["--failed"] * failed]
        os.execv(sys.executable, [*sys.orig_argv, *flags])
    sys.exit(failed or options.failed)


if __name__ == "__main__":
    main()
